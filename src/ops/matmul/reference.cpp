// A product on the CPU, in double.
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/elements.hpp"
#include "core/threads.hpp"
#include "expr/program.hpp"
#include "ops/matmul/problem.hpp"

namespace warploom::matmul_ops {
namespace {

using device::i64;

double element(const device::Strided& view, DType dtype, i64 offset) {
  return load_element(dtype, static_cast<const std::byte*>(view.data) + offset * size_of(dtype));
}

i64 offset_in(const device::Strided& view, int batch, int head, i64 row, i64 column) {
  return batch * view.batch + head * view.head + row * view.row + column * view.column;
}

double value_at(const device::Factor& factor, const FactorTraits& traits, int batch, int head, int row, int depth) {
  const bool nibbles = traits.packing != device::kWholeElements;
  double code =
      element(factor.view, traits.type, offset_in(factor.view, batch, head, row, nibbles ? depth / 2 : depth));
  if (nibbles) {
    constexpr std::array kMagnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    const int bits = static_cast<int>(code) >> depth % 2 * 4 & 15;
    code = traits.packing == device::kFloatNibbles    ? (bits < 8 ? 1 : -1) * kMagnitudes.at(bits % 8)
           : traits.packing == device::kSignedNibbles ? (bits ^ 8) - 8
                                                      : bits - (traits.has_zeros ? 0 : 8);
  }
  if (!traits.scaled) return code;
  const device::ScaleGrid& grid = factor.grid;
  const int down = grid.block_row(batch, head, row), across = depth / grid.block_depth;
  if (traits.has_zeros) code -= element(grid.zeros, u8, grid.offset<false>(grid.zeros, batch, head, down, across));
  return code * element(grid.scales, traits.scale_type,
                        traits.tiled_scales ? grid.offset<true>(grid.scales, batch, head, down, across)
                                            : grid.offset<false>(grid.scales, batch, head, down, across));
}

/// Part of one matrix's product.
struct Part {
  int batch, head, first_row, end_row, first_depth, end_depth;
  bool poisoned = false;
};

class Reference {
 public:
  explicit Reference(const Problem& problem)
      : problem_(problem), args_(problem.arguments), epilogue_(*problem.epilogue) {
    for (const Epilogue::Output& output : epilogue_.outputs)
      formulas_.emplace_back(output.value, epilogue_.variable_names());
  }

  void run() {
    const bool over_rows = problem_.traits.grouping == device::kGroupedRows;
    if (problem_.traits.grouping == device::kUngrouped) {
      for (int matrix = 0; matrix < args_.matrices; ++matrix)
        compute({matrix / args_.heads, matrix % args_.heads, 0, args_.rows, 0, args_.depth});
      return;
    }
    bool bad = false;
    for (int group = 0; group < args_.matrices; ++group)
      bad |= args_.ends[group] < start_of(group) || args_.ends[group] > (over_rows ? args_.rows : args_.depth);
    if (bad) *args_.error_flag = 1;
    for (int group = 0; group < args_.matrices; ++group) {
      const int start = bad ? 0 : start_of(group), end = bad ? 0 : args_.ends[group];
      compute(over_rows ? Part{0, group, start, end, 0, args_.depth} : Part{0, group, 0, args_.rows, start, end, bad});
    }
    if (over_rows) compute({0, 0, bad ? 0 : start_of(args_.matrices), args_.rows, 0, 0, bad});
  }

 private:
  int start_of(int group) const { return group == 0 ? 0 : args_.ends[group - 1]; }

  /// -1 for a bad index.
  int looked_up(const device::IntVector& index, int place, int limit, int top_k) const {
    if (!index) return place;
    if (index[place] >= 0 && index[place] < limit) return index[place] / top_k;
    *args_.error_flag = 1;
    return -1;
  }

  /// Rows `first` to `end`, one after another.
  std::vector<double> values(const device::Factor& factor, const FactorTraits& traits, const Part& part, int first,
                             int end) const {
    const i64 length = part.end_depth - part.first_depth;
    const bool over_depth = problem_.traits.grouping == device::kGroupedDepth;
    std::vector<double> all((end - first) * length);
#pragma omp parallel for num_threads(loop_threads()) if (all.size() > 1 << 14)
    for (int row = first; row < end; ++row) {
      for (int depth = part.first_depth; depth < part.end_depth; ++depth) {
        const int line = over_depth ? row : looked_up(factor.index, row, args_.rows, factor.top_k.value);
        const int place = over_depth ? looked_up(factor.index, depth, args_.depth, factor.top_k.value) : depth;
        all[(row - first) * length + depth - part.first_depth] =
            line < 0 || place < 0 ? NAN : value_at(factor, traits, part.batch, part.head, line, place);
      }
    }
    return all;
  }

  /// `variables` are those of `formulas`, whose inputs start at number `first`.
  void read_inputs(std::vector<double>& variables, const Epilogue& formulas, std::size_t first, const Part& part,
                   i64 row, i64 column) const {
    for (std::size_t i = 0; i < formulas.inputs.size(); ++i) {
      const device::Strided& view = args_.inputs[first + i];
      variables[2 + i] = element(view, formulas.inputs[i].dtype, offset_in(view, part.batch, part.head, row, column));
    }
  }

  void apply_prologue(std::vector<double>& left, const Part& part) const {
    const Epilogue& prologue = *problem_.prologue;
    ExprProgram formula(cast(prologue.outputs[0].value, prologue.outputs[0].dtype), prologue.variable_names());
    std::vector<double> variables(2 + prologue.inputs.size());
    for (i64 i = 0; i < std::ssize(left); ++i) {
      variables[0] = left[i];
      read_inputs(variables, prologue, epilogue_.inputs.size(), part, i / args_.depth, i % args_.depth);
      left[i] = formula.evaluate(variables);
    }
  }

  void compute(const Part& part) {
    if (part.first_row == part.end_row) return;
    std::vector<double> left = values(problem_.a.arguments, problem_.traits.a, part, part.first_row, part.end_row);
    if (problem_.prologue) apply_prologue(left, part);
    const int blocks = divide_up(args_.columns, 16);
    // A thread takes 16 columns, which are whole blocks of any fold.
#pragma omp parallel for num_threads(loop_threads()) schedule(dynamic) if (left.size() * args_.columns > 1 << 16)
    for (int block = 0; block < blocks; ++block)
      compute_columns(part, left, 16 * block, std::min(16 * block + 16, args_.columns));
  }

  void compute_columns(const Part& part, const std::vector<double>& left, int first, int end) const {
    const i64 length = part.end_depth - part.first_depth;
    std::array<std::vector<double>, 2> right;
    for (int side = 0; side < problem_.sides(); ++side)
      right.at(side) = values(problem_.b[side].arguments, problem_.traits.b, part, first, end);
    std::vector<ExprProgram> formulas = formulas_;
    std::vector<double> variables(2 + epilogue_.inputs.size());
    for (int row = part.first_row; row < part.end_row; ++row) {
      const int target = looked_up(args_.scatter, row, args_.rows, 1);
      for (int column = first; column < end && target >= 0; ++column) {
        for (int side = 0; side < problem_.sides(); ++side) {
          const double *x = left.data() + (row - part.first_row) * length,
                       *w = right.at(side).data() + (column - first) * length;
          double sum = 0;
#pragma omp simd reduction(+ : sum)
          for (i64 i = 0; i < length; ++i) sum += x[i] * w[i];
          variables[side] = part.poisoned ? NAN : sum;
        }
        read_inputs(variables, epilogue_, 0, part, target, column);
        for (std::size_t i = 0; i < formulas.size(); ++i)
          write(i, formulas[i].evaluate(variables), part, target, column);
      }
    }
  }

  void write(std::size_t number, double value, const Part& part, int row, int column) const {
    const Epilogue::Output& output = epilogue_.outputs[number];
    const device::Strided& view = args_.outputs[number];
    const bool folds_columns = output.folding == device::kFoldedBlocks;
    const i64 offset = offset_in(view, part.batch, part.head, output.folding == device::kNotFolded ? row : row / 16,
                                 folds_columns ? column / 16 : column);
    if (output.folding != device::kNotFolded) {
      const bool is_first = row % 16 == 0 && (!folds_columns || column % 16 == 0);
      value = output.combine.node().operation->evaluate(
          is_first ? output.identity : element(view, output.dtype, offset), value, 0);
    }
    store_element(output.dtype, static_cast<std::byte*>(view.data) + offset * size_of(output.dtype), value);
  }

  const Problem& problem_;
  const device::ProductArguments& args_;
  const Epilogue& epilogue_;
  std::vector<ExprProgram> formulas_;
};

}  // namespace

void Problem::run_reference() const { Reference(*this).run(); }

}  // namespace warploom::matmul_ops
