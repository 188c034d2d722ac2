"""What a benchmark run produces."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS = "Warploom"
H100 = "NVIDIA H100 80GB HBM3"


@dataclass
class Row:
    """One case. Times are in microseconds."""

    family: str
    case: str
    times: dict[str, float]
    flops: float = 0
    nbytes: float = 0
    # Peers that were not timed in this run; see fixed_figures.py.
    fixed: dict[str, float] = field(default_factory=dict)

    def peers(self) -> dict[str, float]:
        measured = {name: time for name, time in self.times.items() if name != OURS}
        return measured | {f"{name} (fixed figure)": time for name, time in self.fixed.items()}

    def ratios(self) -> dict[str, float]:
        return {name: time / self.times[OURS] for name, time in self.peers().items()}

    def rate(self) -> str:
        if self.flops:
            return f"{self.flops / self.times[OURS] / 1e6:.0f} TFLOP/s"
        return f"{self.nbytes / self.times[OURS] / 1e6:.2f} TB/s" if self.nbytes else ""


@dataclass
class Run:
    card: str
    software: str
    rows: list[Row]

    def save(self, path: Path) -> None:
        rows = ",\n".join(f"  {json.dumps(asdict(row))}" for row in self.rows)
        path.write_text(
            f'{{"card": {json.dumps(self.card)}, "software": {json.dumps(self.software)}, "rows": [\n{rows}\n]}}\n'
        )

    @staticmethod
    def load(path: Path) -> "Run":
        saved = json.loads(path.read_text())
        return Run(saved["card"], saved["software"], [Row(**row) for row in saved["rows"]])
