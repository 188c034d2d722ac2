"""Times Warploom beside its peers on this machine's GPU, or renders saved results into docs/."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.fixed_figures import FIXED_H100_FIGURES
from bench.render import microseconds, render
from bench.results import H100, OURS, Row, Run

ROOT = Path(__file__).parent.parent


def families() -> dict[str, Callable[[int], Iterator[Row]]]:
    from bench import attention, convolution, encoder, matmul, models, rows, serving, training

    return {
        f.__name__: f
        for f in (
            attention.long,
            attention.variants,
            attention.fresh,
            attention.options,
            attention.interfaces,
            attention.host,
            training.training,
            training.fresh_training,
            training.backward,
            training.rules,
            training.fresh_rules,
            training.training_options,
            training.training_host,
            encoder.encoder,
            encoder.encoder_int8,
            encoder.fresh_encoder,
            encoder.encoder_layouts,
            encoder.fp8,
            encoder.fresh_fp8,
            encoder.quantizing,
            serving.decode,
            serving.fresh_decode,
            serving.serving,
            serving.prefill,
            serving.serving_host,
            rows.rows,
            rows.fresh_rows,
            rows.more_rows,
            rows.rows_host,
            matmul.matmul,
            matmul.quantized,
            matmul.own_kernel,
            matmul.fused,
            matmul.grouped,
            matmul.fresh_matmul,
            matmul.matmul_host,
            models.models,
            models.fresh_models,
            models.first_step,
            convolution.convolution,
            convolution.fresh_convolution,
            convolution.positions,
        )
    }


def add_fixed_figures(row: Row, card: str) -> None:
    if card == H100:
        row.fixed = {peer: times[row.case] for peer, times in FIXED_H100_FIGURES.items() if row.case in times}


def measure(names: list[str], seed: int) -> Run:
    import torch

    known = families()
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"There is no family {unknown[0]}; choose from {', '.join(known)}.")
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU that PyTorch can use.")
    software = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}; seed {seed}"
    run = Run(torch.cuda.get_device_name(), software, [])
    print(f"{run.card}; {run.software}")
    for name in names or known:
        torch.manual_seed(seed)
        for row in known[name](seed):
            add_fixed_figures(row, run.card)
            ratios = ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in row.ratios().items())
            print(f"{row.case:52} {microseconds(row.times[OURS]):>7} us {row.rate():>12}  {ratios}", flush=True)
            run.rows.append(row)
            torch.cuda.empty_cache()
    return run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("families", nargs="*", help="by default, all of them")
    parser.add_argument("--seed", type=int, default=0, help="draws the inputs, and the shapes of the fresh families")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the results as JSON")
    parser.add_argument("--render", type=Path, metavar="FILE", help="time nothing; put these results in docs/")
    arguments = parser.parse_args()
    if arguments.render:
        render(Run.load(arguments.render), ROOT / "docs")
        return
    run = measure(arguments.families, arguments.seed)
    if arguments.save:
        run.save(arguments.save)


if __name__ == "__main__":
    main()
