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
  enum Alignment {
    kAligned,  ///< Every run of a thread's elements is one vector in memory.
    kSkewed,   ///< Only the width is odd. Row-major tensors still move as vectors.
    kUnaligned,
  };
  static constexpr int kCount = 36;

  Alignment alignment = kAligned;
  Length length = kShort;
  bool large = false;  ///< Offsets need 64 bits.
  bool many = false;   ///< It takes several calls at once.

  int number() const { return 4 * (3 * length + alignment) + (large ? 2 : 0) + (many ? 1 : 0); }
};

/// The constants of kernel/thread.cuh, and what the source generator and the launch need besides.
struct Tuning {
  Form form;
  int width = 1, tile_rows = 1, vectors = 1, resident_blocks = 1;
  bool ragged = false, masked = false, chunks = false, rounds = false, clustered = false;
  bool interleaved = false;
  bool recomputes = false;    ///< Each pass starts from the stored elements, which take the fewest registers.
  bool loads_ahead = false;   ///< A round's loads start during the round before.
  bool shared_first = false;  ///< What all rows share is loaded with the rest, not when it is used.
  int least_threads = 0, row_threads = 0, waves = 0;
};

/// How an access moves in a kernel of that tuning.
AccessPattern pattern_in(const Tuning& tuning, const Program& program, const Access& access, const Buffer& buffer);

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
  Form::Length length_for(Form::Alignment alignment, std::int64_t columns) const;

  const Program& program_;
  GpuInfo gpu_;
  Config knobs_;
  bool batch_invariant_, blocks_, column_shares_, total_shares_;
  int block_columns_, width_ = 8, held_bytes_ = 0, shared_loads_ = 0;
  /// What the aligned and the skewed forms need of a call. None if they never apply.
  std::array<std::optional<std::vector<Multiple>>, 2> needs_;
  std::array<std::array<std::int64_t, 2>, 3> capacities_{};  ///< By alignment and length.
};

}  // namespace warploom::graph
