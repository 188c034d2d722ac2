// Rewrites a factor that the product kernels cannot read as it is: aligns it, transposes it, widens its codes, or
// splits float32 into bfloat16 terms. A thread makes a run of one line.
#pragma once

#include "device/ptx/sync.cuh"
#include "ops/matmul/codes.cuh"

namespace warploom::device {

template <class Config>
class Stager {
  using Format = typename Config::Source;
  using Code = typename Format::Type;
  using T = typename Config::Target;
  static constexpr bool kAlongDepth = Config::kTargetMajor == kDepthMajor,
                        kNibbles = Format::kPacking != kWholeElements;
  static constexpr int kRun = Config::kRun;
  static constexpr int kElements = kNibbles ? kRun / 2 : kRun;

 public:
  WL_DEVICE Stager(const StageArguments& args, int matrix, int line, int start)
      : args_(args), batch_(matrix / args.heads), head_(matrix % args.heads), line_(line), start_(start) {}

  WL_DEVICE void run() const {
    const Packed<Code, kElements> codes = read();
    T* line = address_of<T>(args_.target, batch_, head_, line_);
    if constexpr (kSame<Code, T> && !Format::kScaled) {
      codes.store(line + start_);
    } else {
      float values[kRun];
      widen(codes, values);
      if constexpr (Config::kSplitsFloats) {
        store_terms(values, line + i64{start_ / 64} * 64 * kFloatTerms + start_ % 64);
      } else {
        store(values, line + start_);
      }
    }
  }

 private:
  WL_DEVICE Packed<Code, kElements> read() const {
    const Strided& view = args_.source.view;
    const i64 step = kAlongDepth ? view.column : view.row;
    const Code* source = address_of<Code>(view, batch_, head_, 0) + line_ * (kAlongDepth ? view.row : view.column) +
                         start_ / (kRun / kElements) * step;
    Packed<Code, kElements> codes;
    if (Format::kMajor == Config::kTargetMajor && start_ + kRun <= args_.length) {
      codes.load(source);
      return codes;
    }
    codes.clear();
    WL_UNROLL for (int i = 0; i < kElements; ++i) {
      if (start_ + i * (kRun / kElements) < args_.length) codes.load_one(i, source + i * (step - 1));
    }
    return codes;
  }

  WL_DEVICE void widen(const Packed<Code, kElements>& codes, float (&values)[kRun]) const {
    const ScaleGrid& grid = args_.source.grid;
    ScaleRow<Format> row;
    if constexpr (Format::kScaled) row.begin(grid, batch_, head_, line_);
    StoredScale<Format> stored{};
    WL_UNROLL for (int i = 0; i < kRun; ++i) {
      if constexpr (kNibbles || sizeof(Code) == 1) {
        using Halves = Widening<Format, f16>;
        const int word = i / (2 * Halves::kPairs);
        values[i] = unpack<f16>(Halves::pair(codes.words[word], kNibbles ? i % 4 : i / 2 % 2, Halves::offset_for(0)),
                                kNibbles ? i / 4 % 2 : i % 2);
      } else {
        values[i] = codes[i];
      }
      const bool inside = start_ + i < args_.length;
      if (Format::kScaled && inside && i % Format::kDepthToScale == 0) stored = row.load(grid, start_ + i);
      values[i] = !inside           ? 0
                  : Format::kScaled ? (values[i] - stored.zero) * decode(stored.scale)
                                    : values[i] - kUsualZero<Format>;
    }
  }

  static WL_DEVICE void store(const float (&values)[kRun], T* target) {
    Packed<T, kRun> run;
    run.set(values, 1);
    run.store(target);
  }

  /// Term t of one factor meets term t of the other, the smallest products first. Only the last term keeps an infinity
  /// or a NaN, since in the others it might meet a zero.
  static WL_DEVICE void store_terms(const float (&values)[kRun], T* target) {
    constexpr int kParts[2][kFloatTerms] = {{2, 0, 1, 1, 0, 3}, {0, 2, 1, 0, 1, 3}};
    float parts[4][kRun];
    WL_UNROLL for (int i = 0; i < kRun; ++i) {
      const bool finite = fabsf(values[i]) < infinity();
      float rest = finite ? values[i] : 0;
      WL_UNROLL for (int part = 0; part < 3; ++part) {
        parts[part][i] = to_float(from_float<bf16>(fminf(fmaxf(rest, -0x1.fep127F), 0x1.fep127F)));
        rest -= parts[part][i];
      }
      parts[3][i] = finite ? parts[0][i] : values[i];
    }
    WL_UNROLL for (int term = 0; term < kFloatTerms; ++term)
        store(parts[kParts[Config::kIsRight][term]], target + 64 * term);
  }

  const StageArguments& args_;
  int batch_, head_, line_, start_;
};

extern "C" __global__ void __launch_bounds__(kStageThreads)
    WL_KERNEL_NAME(const __grid_constant__ StageArguments args) {
  // Lanes follow the source's contiguous axis.
  constexpr int kLines = Config::kBlockLines, kRuns = kStageThreads / kLines;
  const int thread = static_cast<int>(threadIdx.x), rest = static_cast<int>(blockIdx.x) / args.length_blocks;
  const int line = rest % args.line_blocks * kLines + (Config::kTransposes ? thread % kLines : thread / kRuns);
  const int run = static_cast<int>(blockIdx.x) % args.length_blocks * kRuns +
                  (Config::kTransposes ? thread / kLines : thread % kRuns);
  ptx::wait_for_previous_kernel();
  if (line < args.lines && run * Config::kRun < round_up(args.length, 64))
    Stager<Config>(args, rest / args.line_blocks, line, run * Config::kRun).run();
}

}  // namespace warploom::device
