"""Peers that take too long to build for each run, in microseconds on an H100 80GB HBM3. Used on that card alone.

FlashAttention-3 is commit 0251105a, with the faster of nvcc 12.8 and 13.0. TurboMind is commit 1263d5cd, in float16
on shuffled pages of 64, with RoPE and append. Both were timed as timing.py does, with ten launches a graph.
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
        "b16 h16/16 s1024 d128 backward": 743.5,
        "b16 h16/16 s1024 d128 causal backward": 550.1,
        "b4 h16/16 s4096 d128 backward": 2417.2,
        "b4 h16/16 s4096 d128 causal backward": 1322.9,
        "b1 h16/16 s16384 d128 backward": 9213.6,
        "b1 h16/16 s16384 d128 causal backward": 4554.6,
        "b2 h32/8 s8192 d128 backward": 9494.0,
        "b2 h32/8 s8192 d128 causal backward": 4966.3,
    },
    "TurboMind": {
        "b1 h32/8 context32768 d128 16-bit": 62.6,
        "b16 h32/8 context8192 d128 16-bit": 188.7,
        "b64 h32/8 context4096 d128 16-bit": 353.8,
        "b256 h32/8 context1024 d128 16-bit": 361.5,
        "b32 h64/8 context8192 d128 16-bit": 361.8,
        "b32 h32/32 context2048 d128 16-bit": 351.6,
        "b1 h32/8 context32768 d128 int8": 42.9,
        "b16 h32/8 context8192 d128 int8": 111.8,
        "b64 h32/8 context4096 d128 int8": 224.8,
        "b256 h32/8 context1024 d128 int8": 216.1,
        "b32 h64/8 context8192 d128 int8": 215.5,
        "b32 h32/32 context2048 d128 int8": 211.3,
        "b1 h32/8 context32768 d128 int4": 33.0,
        "b16 h32/8 context8192 d128 int4": 86.9,
        "b64 h32/8 context4096 d128 int4": 155.9,
        "b256 h32/8 context1024 d128 int4": 162.9,
        "b32 h64/8 context8192 d128 int4": 161.1,
        "b32 h32/32 context2048 d128 int4": 155.3,
    },
}
