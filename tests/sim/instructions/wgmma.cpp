// A warpgroup's asynchronous products. Each warp computes its own 16 rows, when it waits for them.
#include <cstring>

#include "sim/instructions/fragments.hpp"
#include "sim/tensor_map.hpp"

namespace sim {
namespace {

/// A matrix in shared memory. Its rows run along the operand's free axis (M or N) and its columns along the summed
/// axis, unless it is transposed.
class Descriptor {
 public:
  explicit Descriptor(u64 bits)
      : start_(bits % (1 << 14) * 16),
        leading_((bits >> 16) % (1 << 14) * 16),
        stride_((bits >> 32) % (1 << 14) * 16),
        row_bytes_(256 >> (bits >> 62)) {
    require(bits >> 62 != 0 && (bits >> 49) % 8 == 0, "only swizzled descriptors with no base offset are simulated");
  }

  /// Calls `visit(free, summed, value)` for `count` places of the free axis, from `first` on.
  template <class Visit>
  void read(const Warp& warp, Type type, bool transposed, u32 first, u32 count, const Visit& visit) const {
    const u32 bytes = type.bytes(), chunk = 16 / bytes, depth = product_depth(type);
    for (u32 free = first; free < first + count; free += transposed ? chunk : 1) {
      for (u32 summed = 0; summed < depth; summed += transposed ? 1 : chunk) {
        const u32 row = transposed ? summed : free, column_byte = (transposed ? free : summed) * bytes;
        const u32 address = start_ + column_byte / row_bytes_ * leading_ + row / 8 * stride_ + row % 8 * row_bytes_ +
                            column_byte % row_bytes_;
        std::array<u64, 2> words{~u64{0}, ~u64{0}};
        // A line that nothing wrote spoils only its own results, which may not be wanted. It reads as NaN.
        if (!warp.block->shared.is_unwritten(swizzled(address, row_bytes_)))
          std::memcpy(words.data(), warp.read_shared(swizzled(address, row_bytes_), 16, SharedMemory::Proxy::async),
                      16);
        for (u32 i = 0; i < chunk; ++i) {
          const auto value = static_cast<float>(type.decode(words[2 * i / chunk], static_cast<int>(i % (chunk / 2))));
          visit(free - first + (transposed ? i : 0), summed + (transposed ? 0 : i), value);
        }
      }
    }
  }

 private:
  u32 start_, leading_, stride_, row_bytes_;
};

Action start_product(Statement& s) {
  require(!s.take_one({"f32", "s32"}).empty(), "only 32-bit accumulators are simulated");
  const Type type = s.take_type(), right_type = s.take_type();
  const u32 depth = product_depth(type), width = 2 * s.operands.at(0).registers.size();
  require(s.take(fmt::format("m64n{}k{}", width, depth)), "this shape is not simulated");
  require(type.is_integer() || (s.operands.at(4).offset == 1 && s.operands.at(5).offset == 1),
          "negated operands are not simulated");
  const bool left_in_registers = s.operands[1].registers.size() == 4;
  const bool transpose_left = type.bits == 16 && !left_in_registers && s.operands.at(6).offset != 0,
             transpose_right = type.bits == 16 && s.operands.back().offset != 0;

  return whole_warp(s, [=, operands = s.operands](Warp& w) {
    const std::vector<int>& d = operands[0].registers;
    const auto uniform = [&](int operand) {
      const Lanes& lanes = w[operands[operand].registers[0]];
      require(std::equal(lanes.begin() + 1, lanes.end(), lanes.begin()), "lanes disagree on an operand of wgmma");
      return lanes[0];
    };
    std::vector<float> held = left_in_registers ? left_from_registers(w, operands[1].registers, type)
                                                : std::vector<float>(std::size_t{16} * depth);
    const u64 left_bits = left_in_registers ? 0 : uniform(1), right_bits = uniform(2);
    const bool accumulate = (w[operands[3].registers[0]][0] & 1) != 0;
    for (const int reg : d) w.product_of_register[reg] = w.products.open_group();
    w.products.add(w.products.open_group(), [=, &w, &d, left = std::move(held)]() mutable {
      if (!left_in_registers) {
        Descriptor(left_bits).read(w, type, transpose_left, w.index % 4 * 16, 16,
                                   [&](u32 m, u32 k, float value) { left[m * depth + k] = value; });
      }
      std::vector<float> right(std::size_t{depth} * width);
      Descriptor(right_bits).read(w, right_type, transpose_right, 0, width, [&](u32 n, u32 k, float value) {
        right[k * width + n] = value;
      });
      multiply_into(w, d, accumulate ? d : std::vector<int>(), left, right, type.is_integer());
    });
  });
}

const InstructionFamily kFamily{
    {"wgmma.mma_async", start_product},
    {"wgmma.fence", [](Statement& s) { return whole_warp(s, [](Warp& /*w*/) {}); }},
    {"wgmma.commit_group", [](Statement& s) { return whole_warp(s, [](Warp& w) { w.products.commit(); }); }},
    {"wgmma.wait_group",
     [](Statement& s) {
       return whole_warp(s, [pending = s.operands.at(0).offset](Warp& w) { w.products.finish_all_but(pending); });
     }},
};

}  // namespace
}  // namespace sim
