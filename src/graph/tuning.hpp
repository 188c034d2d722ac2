// How a program's work is divided among threads: the part that is compiled in, and the part that each launch sets.
#pragma once

#include "graph/access_pattern.hpp"
#include "runtime/kernel.hpp"

namespace warploom::graph {

/// The few kernels that one program can need. Sizes choose among them, and have no other effect on code.
struct Form {
  enum Length {
    kShort,     ///< Not a row kernel, or one block holds the row.
    kLong,      ///< A cluster holds the row.
    kStreamed,  ///< Each pass reads the row again.
  };
  static constexpr int kCount = 24;

  bool aligned = true;  ///< Vector access is possible.
  Length length = kShort;
  bool large = false;  ///< Offsets need 64 bits.
  bool many = false;   ///< It takes several calls at once.

  int number() const { return 8 * length + (aligned ? 4 : 0) + (large ? 2 : 0) + (many ? 1 : 0); }
};

/// The constants of kernel/thread.cuh, and what the source generator and the launch need besides.
struct Tuning {
  Form form;
  int width = 1, tile_rows = 1, vectors = 1, lane_bits = 0, resident_blocks = 1;
  bool ragged = false, masked = false, chunks = false, rounds = false, clustered = false;
  bool recomputes = false, prefetches = false;
  int least_threads = 0, row_threads = 0, waves = 0;
  bool spreads = false;
  enum { kEachVector, kEachSweep, kFirst } shared_loads = kFirst;  ///< When what all rows share is loaded.
};

class Tuner {
 public:
  Tuner(const Program& program, std::span<const Buffer> buffers, const GpuInfo& gpu, const Config& knobs,
        bool batch_invariant);

  Form form_for(const std::int64_t* symbols) const;
  /// Those that tensors with aligned addresses can meet.
  std::vector<Form> likely_forms() const;
  Tuning tuning(Form form) const;

  struct Launch {
    device::Geometry geometry;
    LaunchShape shape;
    std::int64_t batch;
  };
  Launch launch(const Tuning& tuning, const std::int64_t* symbols, int registers) const;

 private:
  Form::Length length_for(bool aligned, std::int64_t columns) const;

  const Program& program_;
  GpuInfo gpu_;
  Config knobs_;
  bool batch_invariant_, blocks_, column_shares_, total_shares_, can_align_;
  int block_columns_, width_ = 8, held_bytes_ = 0;
  std::vector<Multiple> needs_;
  std::array<std::array<std::int64_t, 2>, 2> capacities_{};  ///< By alignment and length.
};

}  // namespace warploom::graph
