// A pass on mma.sync: any GPU, any type and any strides. One block computes one tile.
#pragma once

#include "device/ptx/sync.cuh"
#include "device/warp_product.cuh"
#include "ops/attention/backward/strip.cuh"

namespace warploom::device {

template <class Config>
class PortablePass {
  using T = typename Config::Element;
  using Block = typename GradientStrip<Config>::Block;
  static constexpr int kColumns = Config::kBlockKeys, kRows = 16 * Config::kWarps;
  template <int kWidth>
  using Streamed = Choose<kSame<T, float>, PaddedTile<T, kColumns, kWidth>, PermutedTile<T, kColumns, kWidth>>;

  struct Shared {
    PermutedTile<T, kRows, Config::kFirstDepth> first;
    PermutedTile<T, kRows, Config::kSecondDepth> second;
    Streamed<Config::kFirstDepth> streamed_first[Config::kStages];
    Streamed<Config::kSecondDepth> streamed_second[Config::kStages];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

 public:
  static constexpr int kThreads = Config::kWarps * kWarpSize;

  WL_DEVICE PortablePass(const PassArguments& args, const Work& work)
      : args_(args), work_(work), shared_(shared_memory<Shared>()) {}

  WL_DEVICE void run() {
    const Sequence& sequence = work_.sequence;
    const int first_head = work_.head * args_.heads_per_tile, first_row = work_.first_row + 16 * warp_index();
    work_.head = first_head;
    const int start = sequence.query_start + work_.first_row, rows = sequence.queries - work_.first_row;
    start_copy(shared_.first, args_.owned[0], start, rows, Config::kKeyChannels);
    if constexpr (Config::kMakesFirst) start_copy(shared_.second, args_.owned[1], start, rows, Config::kValueChannels);
    WL_UNROLL for (int i = 0; i < Config::kFirstWidth / 2; ++i) first_[0].values[i] = 0;
    WL_UNROLL for (int i = 0; i < Config::kSecondWidth / 2; ++i) second_[0].values[i] = 0;
    WL_NO_UNROLL for (; work_.head < first_head + args_.heads_per_tile; ++work_.head) {
      strip_.begin(args_, work_, first_row);
      stream_head();
      strip_.end(args_);
    }
    ptx::wait_for_copies<0>();
    work_.head = first_head;
    OwnedGradients<Config>{first_[0], second_[0]}.write(args_, work_, first_row);
  }

 private:
  template <class Tile>
  WL_DEVICE void start_copy(Tile& tile, const Grouped& source, int start, int rows, int channels) const {
    const Strided& view = source.view;
    start_tile_copy<kThreads, Config::kAlignedInputs>(
        tile, {address_of<T>(view, work_.sequence.batch, work_.head / source.group, start), view.row, view.column, rows,
               channels});
  }

  WL_DEVICE void start_stage(int stage, KeyStep step) const {
    const int start = work_.sequence.key_start + step.first_key, rows = work_.sequence.keys - step.first_key;
    start_copy(shared_.streamed_first[stage], args_.streamed[0], start, rows, Config::kKeyChannels);
    start_copy(shared_.streamed_second[stage], args_.streamed[1], start, rows, Config::kValueChannels);
  }

  WL_DEVICE void stream_head() {
    BlockWalk<Config> walk(args_.scores, work_);
    const int steps = walk.count();
    KeyStep next = walk.next();
    WL_NO_UNROLL for (int done = 0; done < steps; ++done) {
      const KeyStep step = next;
      const int stage = done % Config::kStages;
      next = walk.next();
      if (done == 0 || Config::kStages == 1) {
        __syncthreads();  // Every warp has left the stage.
        start_stage(0, step);
      }
      ptx::wait_for_copies<0>();
      __syncthreads();  // This stage is whole, and every warp has left the other.
      if (Config::kStages == 2 && done + 1 < steps) start_stage(1 - stage, next);
      multiply_stage(stage, step);
    }
  }

  WL_DEVICE void multiply_stage(int stage, KeyStep step) {
    const Sequence& sequence = work_.sequence;
    const float* statistics = Slots<Config>::statistics(
        args_.slots, args_.slots.first(sequence.batch, work_.head, sequence.key_start) + step.first_key);
    strip_.fetch(args_, step);
    Block dots[1], flows[1], weights[1];
    dots[0].clear();
    flows[0].clear();
    strip_.read_statistics(statistics, flows[0]);
    multiply_transposed(dots, shared_.first, 16 * warp_index(), shared_.streamed_first[stage]);
    if constexpr (Config::kMakesFirst)
      multiply_transposed(flows, shared_.second, 16 * warp_index(), shared_.streamed_second[stage]);
    strip_.weigh(args_, step, statistics, dots[0], flows[0], [&](const Block& given) {
      WL_UNROLL for (int i = 0; i < Block::kCount; ++i) weights[0].values[i] = given.values[i];
    });
    if constexpr (Config::kMakesSecond) multiply(second_, weights, shared_.streamed_second[stage], first_channel());
    if constexpr (Config::kMakesFirst) {
      strip_.differentiate(statistics, dots[0], flows[0]);
      multiply(first_, dots, shared_.streamed_first[stage], first_channel());
    }
  }

  WL_DEVICE int first_channel() const { return Config::kSlices == 1 ? 0 : work_.first_channel; }

  const PassArguments& args_;
  Work work_;
  Shared& shared_;
  GradientStrip<Config> strip_;
  Accumulator<Config::kFirstWidth> first_[1];
  Accumulator<Config::kSecondWidth> second_[1];
};

extern "C" __global__ void __launch_bounds__(PortablePass<Config>::kThreads)
    WL_KERNEL_NAME(const __grid_constant__ PassArguments args) {
  ptx::wait_for_previous_kernel();
  const TileOrder<Config, 0> order(args.scores, 16 * Config::kWarps);
  if (blockIdx.x < order.count()) PortablePass<Config>(args, order[blockIdx.x]).run();
}

}  // namespace warploom::device
