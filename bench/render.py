"""Writes a run into docs/performance.md, between the markers of each family, and draws the chart."""

import re
import statistics
from pathlib import Path

from bench.results import OURS, Row, Run


def microseconds(time: float) -> str:
    return f"{time:,.0f}" if time >= 100 else f"{time:.1f}"


def table(rows: list[Row]) -> str:
    peers = list(dict.fromkeys(peer for row in rows for peer in row.peers()))
    lines = [["case", f"{OURS}, us", "rate", *(f"against {peer}" for peer in peers)]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        cells = {peer: f"{row.ratios()[peer]:.2f}x ({microseconds(time)})" for peer, time in row.peers().items()}
        lines.append([row.case, microseconds(row.times[OURS]), row.rate(), *(cells.get(peer, "") for peer in peers)])
    if len(rows) > 4 and all(peers[0] in row.peers() for row in rows):
        means = [statistics.geometric_mean(row.ratios()[peer] for row in rows if peer in row.peers()) for peer in peers]
        lines.append(["geometric mean", "", "", *(f"**{mean:.2f}x**" for mean in means)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def fill_page(page: str, run: Run) -> str:
    sections = {"machine": f"{run.card}; {run.software}.\n"}
    for family in dict.fromkeys(row.family for row in run.rows):
        sections[family] = table([row for row in run.rows if row.family == family])
    return re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
        lambda found: found[1] + sections[found[2]] + found[3],
        page,
        flags=re.DOTALL,
    )


def draw_chart(run: Run, path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS})
    rows = [row for row in run.rows if row.family in ("long", "training", "rules", "decode", "rows")][::-1]
    best = [min(row.ratios().items(), key=lambda item: item[1]) for row in rows]
    figure, axes = pyplot.subplots(figsize=(10, 1.2 + 0.24 * len(rows)), layout="constrained")
    ratios = [ratio for _, ratio in best]
    bars = axes.barh(
        [row.case for row in rows], ratios, color=["#2a7f62" if ratio >= 1 else "#b5482a" for ratio in ratios]
    )
    axes.bar_label(bars, [f"{ratio:.2f}x {peer}" for peer, ratio in best], padding=6, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, max(ratios) + 0.9), xlabel="speed relative to the fastest peer", title=f"{OURS} on an {run.card}")
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def render(run: Run, docs: Path) -> None:
    page = docs / "performance.md"
    page.write_text(fill_page(page.read_text(), run))
    draw_chart(run, docs / "performance.svg")
