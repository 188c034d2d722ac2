from pathlib import Path

from bench.__main__ import add_fixed_figures
from bench.render import draw_chart, fill_page
from bench.results import H100, OURS, Row, Run

ROOT = Path(__file__).parents[2]


def test_fixed_figures_are_used_on_an_h100_only():
    row = Row("long", "b16 h16/16 s1024 d128", {OURS: 100, "cuDNN": 150})
    add_fixed_figures(row, "NVIDIA H200")
    assert row.ratios() == {"cuDNN": 1.5}
    add_fixed_figures(row, H100)
    assert row.ratios() == {"cuDNN": 1.5, "FlashAttention-3 (fixed figure)": 2.135}


def test_the_page_shows_the_saved_results(tmp_path):
    run = Run.load(ROOT / "bench" / "h100.json")
    page = (ROOT / "docs" / "performance.md").read_text()
    assert fill_page(page, run) == page
    draw_chart(run, tmp_path / "chart.svg")
    assert run.card in (tmp_path / "chart.svg").read_text()
