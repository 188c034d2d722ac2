#pragma once

#include "device/pipeline.cuh"
#include "ops/attention/decode_rows.cuh"
#include "ops/attention/decode_schedule.cuh"
#include "ops/rope/rotary.cuh"

namespace warploom::device {

template <class Config>
struct DecodeLayout {
  using Workers = ThreadGroup<kScoutWarp * kWarpSize, 1>;
  using Schedule = DecodeSchedule<Config, Workers>;
  using EarlySchedule = DecodeSchedule<Config, ThreadGroup<kWarpSize>, true>;

  struct Separate {
    StoredTile<Config, Config::kKeyChannels> keys;
    StoredTile<Config, Config::kValueChannels> values;
  };
  union Together {
    StoredTile<Config, Config::kKeyChannels> keys, values;
  };

  union Stage {
    Choose<Config::kValuesInKeys, Together, Separate> tiles;
    /// Before a segment's last stage is released, it carries each warp's result to the others.
    struct {
      float rows[8][Config::kSliceChannels + 4];
      float2 statistics[8];
    } results[kMathWarps];
  };

  struct Shared {
    Stage stages[Config::kStages];
    Segment segments[kMathWarps];  ///< Each warp's copy, to spare registers.
    Pipeline<Config::kStages> pipeline;
    Pipeline<4> appended;  ///< A step for each segment that holds new tokens.
    typename Schedule::Shared schedule;
    typename EarlySchedule::Shared early_schedule;
    RopeTable<Config> rope;
  };
  static_assert(sizeof(Shared) <= Config::kQueryOffset);

  static WL_DEVICE Shared& shared() { return shared_memory<Shared>(); }
  /// They come last, and the launch makes room for as many as the call has.
  static WL_DEVICE auto* queries() {
    return reinterpret_cast<typename DecodeRows<Config>::QueryRow*>(&shared_memory<u8>() + Config::kQueryOffset);
  }
};

}  // namespace warploom::device
