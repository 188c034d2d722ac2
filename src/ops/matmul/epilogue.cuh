// From a warp's 16 rows of sums to the results: reads the other inputs, applies the formulas, and stores.
#pragma once

#include "device/elements.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/sync.cuh"
#include "device/ptx/tma.cuh"
#include "ops/matmul/formula_inputs.cuh"

namespace warploom::device {

/// A strip of `kColumns` goes out in chunks. Each passes through a slot of shared memory that is the warp's own, so
/// that stores are whole lines, and the copy engine can make them while the warp goes on.
template <class Config, int kColumns>
class Epilogue {
  static constexpr int kChunk = Config::kChunkColumns, kCount = kChunk / 2;
  using Inputs = FormulaInputs<Config, kChunk>;

 public:
  struct alignas(Config::kSlotBytes / 2) Slots {
    u8 bytes[Config::kSlots][Config::kSlotBytes];
  };

  /// Outputs that are `kBulk` need `maps`.
  WL_DEVICE Epilogue(const ProductArguments& args, Slots& slots, const TensorMap* maps = nullptr)
      : args_(args), slots_(slots), maps_(maps) {}

  WL_DEVICE void prefetch(const Work& work, int row) const {
    if constexpr (!Config::kSplit) FormulaInputs<Config, kColumns>::prefetch(args_, work, row);
  }

  /// Of a paired product, `sums` has the first's columns and then the second's.
  template <class Sums>
  WL_DEVICE void run(Sums& sums, const Work& work, int first_row, int first_column) {
    if (first_row >= work.row_end) return;
    if constexpr (Config::kSplit) {
      store_partial_sums<Config, kColumns>(args_, sums, work, first_row, first_column);
    } else {
      const Strip strip = strip_for<Config>(args_, work, first_row, sums);
      Inputs inputs[2];
      inputs[0].load(args_, strip, first_column);
      WL_UNROLL for (int chunk = 0; chunk < kColumns / kChunk; ++chunk) {
        const int column = first_column + chunk * kChunk;
        if (column >= args_.columns) break;
        if (chunk + 1 < kColumns / kChunk) inputs[(chunk + 1) % 2].load(args_, strip, column + kChunk);
        write<0>(strip, column, [&](int i) {
          typename Config::Values values;
          values.product = sums.values[chunk * kCount + i];
          if constexpr (Config::kSides == 2) values.second = sums.values[kColumns / 2 + chunk * kCount + i];
          inputs[chunk % 2].give(values, i);
          return values;
        });
      }
    }
  }

  /// The slots must outlive the stores.
  WL_DEVICE void finish() const {
    if constexpr (Config::kAnyBulk) ptx::wait_for_stores<0>();
  }

 private:
  template <int kNumber, class ValuesAt>
  WL_DEVICE void write(const Strip& strip, int column, const ValuesAt& values_at) {
    using Output = typename Config::template Output<kNumber>;
    decltype(Output::of(values_at(0))) results[kCount];
    WL_UNROLL for (int i = 0; i < kCount; ++i) results[i] = Output::of(values_at(i));
    if constexpr (Output::kFolding == kNotFolded) {
      store<Output>(results, kNumber, strip, column);
    } else {
      fold<Output>(results, args_.outputs[kNumber], strip, column);
    }
    if constexpr (kNumber + 1 < Config::kOutputs) write<kNumber + 1>(strip, column, values_at);
  }

  /// With the copy engine's swizzle for lines of that length.
  template <class T>
  static WL_DEVICE T* in_slot(u8* slot, u32 row, u32 column) {
    constexpr u32 kLineBytes = kChunk * sizeof(T);
    const u32 line = row * kLineBytes;
    return reinterpret_cast<T*>(slot + line +
                                (column * static_cast<u32>(sizeof(T)) ^ line / 128 % (kLineBytes / 16) * 16));
  }

  template <class Output, class Value>
  WL_DEVICE void store(const Value (&results)[kCount], int number, const Strip& strip, int column) {
    using T = typename Output::Type;
    const int lane = lane_index();
    u8* slot = slots_.bytes[next_slot_];
    next_slot_ = next_slot_ + 1 == Config::kSlots ? 0 : next_slot_ + 1;
    if constexpr (Config::kAnyBulk) ptx::wait_for_stores<Config::kSlots - 1>();
    __syncwarp();
    if constexpr (Config::kAnyBulk && sizeof(T) == 2) {
      WL_UNROLL for (int i = 0; i < kCount; i += 8) {
        Packed<T, 8> pairs;
        pairs.set(&results[i], 1);
        ptx::store_matrices(shared_address(in_slot<T>(slot, lane % 16, 2 * i + lane / 16 * 8)), pairs.words);
      }
    } else {
      WL_UNROLL for (int i = 0; i < kCount; i += 2) {
        Packed<T, 2> pair;
        pair.set(&results[i], 1);
        pair.store(in_slot<T>(slot, thread_row(i / 2 % 2), i / 4 * 8 + thread_column()));
      }
    }
    if constexpr (Config::kAnyBulk) ptx::fence_for_async_readers();
    __syncwarp();
    const Strided& view = args_.outputs[number];
    // The copy engine stops only at the tensor's end, not at a group's.
    if (Output::kBulk && (Config::kGrouping != kGroupedRows || strip.whole)) {
      if constexpr (Output::kBulk) {
        if (lane == 0)
          ptx::store_box(maps_[number], box_origin(view, strip, strip.first_row, column), shared_address(slot));
      }
    } else {
      copy_out<T, Output::kAligned>(slot, view, strip, column);
    }
    if constexpr (Config::kAnyBulk) ptx::commit_stores();
  }

  template <class T, bool kAligned>
  WL_DEVICE void copy_out(u8* slot, const Strided& view, const Strip& strip, int first_column) const {
    constexpr int kRun = kAligned ? 16 / sizeof(T) : 1, kRuns = kChunk / kRun;
    _Pragma("unroll 4") for (int first = 0; first < 16 * kRuns; first += kWarpSize) {
      const int line = (first + lane_index()) / kRuns, place = (first + lane_index()) % kRuns * kRun;
      const int row = strip.row_of<Config::kScattered>(line), column = first_column + place;
      if (line >= 16 || row < 0 || column >= args_.columns) continue;
      T* target = address_of<T>(view, strip.batch, strip.head, row) + (kAligned ? column : column * view.column);
      Packed<T, kRun> run;
      run.load(in_slot<T>(slot, line, place));
      run.store(target);
    }
  }

  template <class Output>
  WL_DEVICE void fold(const float (&results)[kCount], const Strided& view, const Strip& strip, int first_column) const {
    struct Both {
      float left, right;
    };
    const auto combine = [](float left, float right) { return Output::combine(Both{left, right}); };
    const float nothing = Output::identity(0);
    float* line = address_of<float>(view, 0, 0, strip.first_row / 16);
    float all = nothing;
    WL_UNROLL for (int i = 0; i < kCount; ++i) {
      if (i / 2 % 2 != 0) continue;
      const int column = first_column + thread_column() + Accumulator<kChunk>::column_of(i);
      float value = combine(strip.rows[0] < 0 ? nothing : results[i], strip.rows[1] < 0 ? nothing : results[i + 2]);
      if constexpr (Output::kFolding == kFoldedColumns) {
        WL_UNROLL for (int distance = 4; distance < kWarpSize; distance *= 2) value =
            combine(value, __shfl_xor_sync(~0U, value, distance));
        if (lane_index() < 4 && column < args_.columns) line[column] = value;
      } else {
        all = combine(all, column < args_.columns ? value : nothing);
      }
    }
    if constexpr (Output::kFolding == kFoldedBlocks) {
      // Such a fold is a minimum or a maximum, so each block of the chunk can take the chunk's.
      WL_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) all =
          combine(all, __shfl_xor_sync(~0U, all, distance));
      if (16 * lane_index() < min(kChunk, args_.columns - first_column)) line[first_column / 16 + lane_index()] = all;
    }
  }

  const ProductArguments& args_;
  Slots& slots_;
  const TensorMap* maps_;
  int next_slot_ = 0;
};

}  // namespace warploom::device
