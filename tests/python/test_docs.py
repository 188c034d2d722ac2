import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_examples(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL))


@pytest.mark.parametrize("page", list(filter(python_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(device, page):
    names = {}
    exec(python_examples(page).replace('"cuda"', f'"{device}"'), names)
    assert names["out"].isfinite().all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_coverage_table_names_real_tests():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("*test*") if path.suffix in (".cpp", ".py"))
    tests = set(re.findall(r"(?:^TEST\w*\(\w+, |^def )(\w+)", sources, flags=re.MULTILINE))
    rows = [line.split("|") for line in (ROOT / "docs" / "coverage.md").read_text().splitlines()]
    named = {name for row in rows if len(row) > 3 for name in re.findall(r"`(\w+)`", row[3])}
    assert named
    assert named - tests == set()
