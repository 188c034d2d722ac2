// One warp's matrix instructions: mma.sync, ldmatrix, stmatrix and movmatrix.
#include <cstring>

#include "sim/instructions/fragments.hpp"

namespace sim {

std::vector<float> left_from_registers(Warp& warp, const std::vector<int>& registers, Type type) {
  const int depth = product_depth(type), packed = 32 / type.bits;
  std::vector<float> left(std::size_t{16} * depth);
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < std::ssize(registers) * packed; ++i) {
      const int reg = i / packed, row = lane / 4 + reg % 2 * 8,
                column = reg / 2 * depth / 2 + lane % 4 * packed + i % packed;
      left[row * depth + column] = static_cast<float>(type.decode(warp[registers[reg]][lane], i % packed));
    }
  }
  return left;
}

void multiply_into(Warp& warp, const std::vector<int>& d, const std::vector<int>& c, const std::vector<float>& left,
                   const std::vector<float>& right, bool integers) {
  const std::size_t depth = left.size() / 16, width = right.size() / depth;
  std::vector<float> product(16 * width);
  for (std::size_t i = 0; i < 16 * depth; ++i) {
    float* out = &product[i / depth * width];
    const float *in = &right[i % depth * width], factor = left[i];
    for (std::size_t n = 0; n < width; ++n) out[n] += factor * in[n];
  }
  std::vector<Lanes> given;  // A result may go to the register that another started from.
  for (std::size_t i = 0; c != d && i < c.size(); ++i) given.push_back(warp[c[i]]);
  for (std::size_t i = 0; i < d.size(); ++i) {
    for (std::size_t lane = 0; lane < 32; ++lane) {
      const float sum = product[(lane / 4 + i / 2 % 2 * 8) * width + i / 4 * 8 + lane % 4 * 2 + i % 2];
      const u64 before = c.empty() ? 0 : (given.empty() ? warp[c[i]] : given[i])[lane];
      // One product of int8 is under 2^24, so a float holds it.
      warp[d[i]][lane] = integers ? static_cast<u32>(before + static_cast<int>(sum))
                                  : as_bits(c.empty() ? sum : sum + as_float(before));
    }
  }
}

namespace {

/// Volta's: lanes 4i to 4i + 3 and those 16 higher make one product of their own.
Action multiply_in_groups(Statement& s, Type type) {
  return whole_warp(s, [=, operands = s.operands](Warp& w) {
    const auto element = [&](int operand, int lane, int line, int depth) {
      return type.decode(w[operands[operand].registers[depth / 2]][(lane & 12) + line % 4 + line / 4 * 16], depth % 2);
    };
    std::array<Lanes, 8> results{};
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const int row = (lane & 1) + (i & 2) + lane / 16 * 4, column = (i & 4) + (lane & 2) + (i & 1);
        double sum = as_float(w[operands[3].registers[i]][lane]);
        for (int depth = 0; depth < 4; ++depth) sum += element(1, lane, row, depth) * element(2, lane, column, depth);
        results[i][lane] = as_bits(static_cast<float>(sum));
      }
    }
    for (int i = 0; i < 8; ++i) w[operands[0].registers[i]] = results[i];
  });
}

Action multiply(Statement& s) {
  const std::string sum(s.take_one({"f32", "s32"}));
  require(s.take("row") && s.take("col") && s.take(sum), "only 32-bit accumulators are simulated");
  const Type type = s.take_type(), right_type = s.take_type();
  if (s.take("m8n8k4")) return multiply_in_groups(s, type);
  // Turing's shapes are the first registers of Ampere's.
  const int depth = product_depth(type), packed = 32 / type.bits;
  require(s.take(fmt::format("m16n8k{}", depth)) || s.take(type.bits == 8 ? "m8n8k16" : "m16n8k8"),
          "this shape is not simulated");
  return whole_warp(s, [=, operands = s.operands](Warp& w) {
    std::vector<float> right(std::size_t{8} * depth);
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < std::ssize(operands[2].registers) * packed; ++i) {
        const int row = i / packed * depth / 2 + lane % 4 * packed + i % packed;
        right[row * 8 + lane / 4] =
            static_cast<float>(right_type.decode(w[operands[2].registers[i / packed]][lane], i % packed));
      }
    }
    multiply_into(w, operands[0].registers, operands[3].registers, left_from_registers(w, operands[1].registers, type),
                  right, type.is_integer());
  });
}

/// An 8 x 8 matrix of 16-bit values. In a register, lane i holds values 2i and 2i + 1.
using Matrix = std::array<u16, 64>;

Matrix transposed(const Matrix& matrix) {
  Matrix result{};
  for (int i = 0; i < 64; ++i) result[i] = matrix[i % 8 * 8 + i / 8];
  return result;
}

Matrix from_register(const Lanes& lanes) {
  Matrix matrix{};
  for (int i = 0; i < 64; ++i) matrix[i] = static_cast<u16>(lanes[i / 2] >> i % 2 * 16);
  return matrix;
}

Lanes to_register(const Matrix& matrix) {
  Lanes lanes{};
  for (int i = 0; i < 64; ++i) lanes[i / 2] |= u64{matrix[i]} << i % 2 * 16;
  return lanes;
}

template <bool kStore>
Action transfer_matrices(Statement& s) {
  s.ignore({"m8n8", "x1", "x2", "x4", "b16"});
  require(s.take("shared"), "generic addresses are not simulated");
  const Operand address = s.operands.at(kStore ? 0 : 1);
  return whole_warp(s, [=, transpose = s.take("trans"), registers = s.operands.at(kStore ? 1 : 0).registers](Warp& w) {
    const Lanes bases = w[address.registers[0]];
    for (std::size_t index = 0; index < registers.size(); ++index) {
      Matrix matrix = from_register(w[registers[index]]);
      if (kStore && transpose) matrix = transposed(matrix);
      for (std::size_t row = 0; row < 8; ++row) {
        const u64 at = bases[8 * index + row] + address.offset;
        if constexpr (kStore) {
          std::memcpy(w.write_shared(at, 16), &matrix[8 * row], 16);
        } else {
          std::memcpy(&matrix[8 * row], w.read_shared(at, 16), 16);
        }
      }
      if (!kStore) w[registers[index]] = to_register(transpose ? transposed(matrix) : matrix);
    }
  });
}

Action transpose_register(Statement& s) {
  s.ignore({"m8n8", "trans", "b16"});
  return whole_warp(s, [d = s.reg(0), a = s.reg(1)](Warp& w) { w[d] = to_register(transposed(from_register(w[a]))); });
}

const InstructionFamily kFamily{
    {"mma", multiply},
    {"ldmatrix", transfer_matrices<false>},
    {"stmatrix", transfer_matrices<true>},
    {"movmatrix", transpose_register},
};

}  // namespace
}  // namespace sim
