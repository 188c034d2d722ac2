"""Peers that take too long to build for each run, in microseconds on an H100 80GB HBM3. Used on that card alone.

FlashAttention-3 is commit 0251105a, with the faster of nvcc 12.8 and 13.0, timed as timing.py does with ten launches
a graph.
"""

FIXED_H100_FIGURES: dict[str, dict[str, float]] = {
    "FlashAttention-3": {
        "b16 h16/16 s1024 d128": 213.5,
        "b16 h16/16 s1024 d128 causal": 147.5,
        "b4 h16/16 s4096 d128": 758.3,
        "b4 h16/16 s4096 d128 causal": 399.6,
        "b1 h16/16 s16384 d128": 3089.3,
        "b1 h16/16 s16384 d128 causal": 1527.0,
        "b2 h32/8 s8192 d128": 3219.4,
        "b2 h32/8 s8192 d128 causal": 1714.9,
        "b4 h32/32 s4096 d64": 1093.6,
        "b4 h32/32 s4096 d64 causal": 597.8,
    },
}
