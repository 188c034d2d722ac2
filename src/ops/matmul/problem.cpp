#include "ops/matmul/problem.hpp"

#include <cstring>
#include <numeric>

#include "core/arithmetic.hpp"
#include "core/checker.hpp"
#include "ops/matmul/choice.hpp"
#include "ops/matmul/engines.hpp"
#include "runtime/gpu.hpp"
#include "runtime/kernel_views.hpp"
#include "runtime/tensor_map.hpp"

namespace warploom::matmul_ops {
namespace {

/// Leaves kernels room to step past the end.
constexpr std::int64_t kLargest = (std::int64_t{1} << 31) - (1 << 20);
constexpr int kWhole = 1 << 30;

int checked_size(const char* what, std::int64_t size) {
  if (size > kLargest) reject("matmul: there are {} {}; the limit is {}", size, what, kLargest);
  return static_cast<int>(size);
}

std::uint32_t ragged_word(const Tensor& tensor) {
  const auto end = static_cast<std::uint32_t>(byte_range(tensor).second);
  return end % 4 == 0 ? 1 : end - end % 4;
}

Tensor with_four_axes(const Tensor& tensor) { return with_rank(tensor, 4); }

bool has_aligned_lines(const Tensor& matrices) {
  return fits_tensor_map(matrices) && (matrices.size(2) <= 1 || matrices.stride(2) >= matrices.size(3));
}

device::Major major_of(const Tensor& matrices) {
  return has_aligned_lines(matrices)                   ? device::kDepthMajor
         : has_aligned_lines(matrices.transpose(2, 3)) ? device::kRowMajor
                                                       : device::kAnyStrides;
}

Matrices describe_factor(const Request::Side& side, const std::optional<Tensor>& index, int top_k,
                         FactorTraits& traits) {
  const Factor<Tensor>& factor = *side.factor;
  const FactorFormat& format = factor.format;
  const Tensor whole = with_four_axes(factor.data);
  const std::int64_t half = whole.size(2) / 2, first_row = side.half == 1 ? half : 0;
  Matrices matrices{without_repeats(side.half < 0 ? whole : whole.slice(2, first_row, first_row + half))};
  matrices.arguments = {
      .view = strided(matrices.data), .index = int_vector(index), .top_k = device::Divisor::of(top_k)};
  traits = {.type = whole.dtype(),
            .packing = static_cast<device::Nibbles>(format.packing),
            .major = major_of(matrices.data),
            .indexed = index.has_value()};
  if (!factor.scales) return matrices;

  const int block_rows = format.block_rows == 0 ? kWhole : format.block_rows;
  const int block_depth = format.block_columns == 0 ? kWhole : format.block_columns;
  const bool flat = factor.scales->rank() == 2;
  if (flat) checked_size("scaled rows", whole.size(0) * whole.size(1) * whole.size(2));
  device::ScaleGrid& grid = matrices.arguments.grid;
  grid = {.scales = strided(with_four_axes(*factor.scales)),
          .zeros = factor.zeros ? strided(with_four_axes(*factor.zeros)) : device::Strided{},
          .first_row = static_cast<int>(first_row),
          .batch_rows = flat && whole.size(0) > 1 ? static_cast<int>(whole.size(1) * whole.size(2)) : 0,
          .head_rows = flat && whole.size(1) > 1 ? static_cast<int>(whole.size(2)) : 0,
          .block_rows = device::Divisor::of(block_rows),
          .block_depth = device::Divisor::of(block_depth),
          .tiles_across = format.tiled_scales ? static_cast<int>(factor.scales->size(-1) / 4) : 0,
          .ragged_scales = ragged_word(*factor.scales),
          .ragged_zeros = factor.zeros ? ragged_word(*factor.zeros) : 1};
  // Scales differ among the matrices, so the codes must count as different too.
  if (matrices.data.size(0) != whole.size(0) || matrices.data.size(1) != whole.size(1)) {
    matrices.data = side.half < 0 ? whole : whole.slice(2, first_row, first_row + half);
    traits.major = device::kAnyStrides;
  }
  traits.scaled = true;
  traits.has_zeros = factor.zeros.has_value();
  traits.tiled_scales = format.tiled_scales;
  traits.scale_type = factor.scales->dtype();
  traits.depth_to_scale = std::gcd(block_depth, 128);
  traits.simple_scales =
      block_depth == traits.depth_to_scale && grid.scales.column == 1 && (!factor.zeros || grid.zeros.column == 1);
  traits.rows_to_scale = (block_rows | grid.first_row | grid.batch_rows | grid.head_rows) % 128 == 0 ? 128 : 1;
  return matrices;
}

/// The left factor's scales run down its rows, and the right factor's come in whole 16 bytes.
bool has_library_blocks(const Factor<Tensor>& a, const Factor<Tensor>& b, const device::ProductArguments& args) {
  const auto is_dense = [](const Factor<Tensor>& x, int block_rows, int inner) {
    return x.scales && x.scales->rank() == 2 && x.scales->dtype() == f32 &&
           x.format == FactorFormat{Packing::none, block_rows, 128} && x.scales->stride(inner) == 1 &&
           x.scales->stride(1 - inner) == x.scales->size(inner) && x.scales->size(inner) % 4 == 0 &&
           reinterpret_cast<std::uintptr_t>(x.scales->data()) % 16 == 0;
  };
  return is_dense(a, 1, 0) && is_dense(b, 128, 1) && args.columns % 128 == 0 && args.depth % 128 == 0;
}

std::string describe(const FactorTraits& traits) {
  constexpr std::array kPackings{"", "uint4", "int4", "e2m1"};
  constexpr std::array kMajors{"", " transposed", " strided"};
  std::string text = fmt::format(
      "{}{}", traits.packing == device::kWholeElements ? name_of(traits.type) : kPackings.at(traits.packing),
      kMajors.at(traits.major));
  if (traits.scaled) text += fmt::format(" with {}x{} scales", traits.rows_to_scale, traits.depth_to_scale);
  return traits.indexed ? text + " gathered" : text;
}

}  // namespace

device::Strided strided(const Tensor& matrices) {
  const auto stride = [&](int axis) { return matrices.size(axis) == 1 ? 0 : matrices.stride(axis); };
  return {matrices.data(), stride(0), stride(1), stride(2), stride(3)};
}

Problem::Problem(const Request& request)
    : traits{.wide = request.wide,
             .grouping = request.grouping,
             .tf32 = request.options.tf32 && request.wide == f32,
             .fast_accumulation = request.options.fast_accumulation,
             .batch_invariant = request.batch_invariant,
             .epilogue = request.epilogue->fingerprint,
             .prologue = request.prologue ? request.prologue->fingerprint : Epilogue::Fingerprint{}},
      epilogue(request.epilogue),
      prologue(request.prologue) {
  const Routing<Tensor> routing = request.routing != nullptr ? *request.routing : Routing<Tensor>{};
  const bool over_depth = traits.grouping == device::kGroupedDepth;
  // A weight gradient is the transposed gradient, whose rows were scattered, times the transposed input.
  a = describe_factor(request.a, over_depth ? routing.scatter : routing.gather, over_depth ? 1 : routing.top_k,
                      traits.a);
  for (int side = 0; side < sides(); ++side) {
    FactorTraits own;
    b[side] = describe_factor(request.b[side], over_depth ? routing.gather : std::nullopt, routing.top_k, own);
    if (side == 0) traits.b = own;
    if (own.major != traits.b.major) traits.b.major = device::kAnyStrides;
    traits.b.simple_scales &= own.simple_scales;
    traits.b.rows_to_scale = std::min(traits.b.rows_to_scale, own.rows_to_scale);
  }

  const Tensor left = with_four_axes(request.a.factor->data), right = with_four_axes(request.b[0].factor->data);
  const auto broadcast = [&](int axis) { return left.size(axis) == 1 ? right.size(axis) : left.size(axis); };
  const std::int64_t heads = request.routing != nullptr ? routing.ends.size(0) : broadcast(1);
  arguments.matrices = checked_size("matrices", broadcast(0) * heads);
  arguments.heads = device::Divisor::of(arguments.matrices == 0 ? 1 : static_cast<int>(heads));
  arguments.rows = checked_size("rows", !over_depth && routing.gather ? routing.gather->size(0) : left.size(2));
  arguments.columns = checked_size("columns", b[0].data.size(2));
  arguments.depth = checked_size("terms in each sum", left.size(3) * (traits.a.bits() == 4 ? 2 : 1));
  traits.is_one_plain_batch = broadcast(0) == 1 && arguments.depth > 0 && request.routing == nullptr &&
                              (arguments.matrices == 1 || (!traits.a.scaled && request.inputs.empty()));
  traits.has_whole_chunks = size_of(traits.a.type) == 1 && arguments.depth % 32 == 0 && arguments.columns % 16 == 0;
  traits.has_library_blocks = has_library_blocks(*request.a.factor, *request.b[0].factor, arguments);
  if (request.routing != nullptr) {
    if (heads == 0 && !over_depth && arguments.rows > 0) reject("grouped_linear: there are rows, but no experts");
    arguments.ends = int_vector(routing.ends);
    if (!over_depth) arguments.scatter = int_vector(routing.scatter);
    traits.scattered = !over_depth && routing.scatter;
    arguments.error_flag = index_error_flag(device());
  }

  for (std::size_t i = 0; i < request.inputs.size(); ++i) {
    const Tensor input = with_four_axes(request.inputs[i]);
    device::Strided& view = arguments.inputs[i] = strided(input);
    const bool after = i < epilogue->inputs.size();
    const Epilogue::Input& kind = after ? epilogue->inputs[i] : prologue->inputs[i - epilogue->inputs.size()];
    if (kind.is_number && device().is_gpu()) std::memcpy(&view.row, input.data(), size_of(input.dtype()));
    if (kind.along_columns && (after ? arguments.columns : arguments.depth) % 2 == 0 &&
        has_aligned_rows(input, 2 * size_of(input.dtype())))
      traits.inputs_in_pairs |= 1 << i;
    if (epilogue->affine && epilogue->affine->bias == i) traits.has_aligned_bias = has_aligned_rows(input, 16);
  }
  for (std::size_t i = 0; i < request.outputs.size(); ++i) {
    const Tensor& given = request.outputs[i];
    const Tensor output = (request.reshaped_outputs >> i & 1) == 0
                              ? with_four_axes(given)
                              : Tensor(given.data(), given.dtype(),
                                       {broadcast(0), traits.grouping == device::kGroupedRows ? 1 : heads,
                                        arguments.rows, arguments.columns},
                                       device());
    arguments.outputs[i] = strided(output);
    if (output.size(3) * size_of(output.dtype()) % 16 == 0 && has_aligned_lines(output))
      traits.aligned_outputs |= 1 << i;
  }
}

Tensor Problem::output(int number) const {
  const device::Strided& view = arguments.outputs[number];
  const Epilogue::Output& own = epilogue->outputs[number];
  return {
      view.data,
      own.dtype,
      {arguments.matrices / arguments.heads.value, traits.grouping == device::kGroupedRows ? 1 : arguments.heads.value,
       own.folding == device::kNotFolded ? arguments.rows : divide_up(arguments.rows, 16),
       own.folding == device::kFoldedBlocks ? divide_up(arguments.columns, 16) : arguments.columns},
      {view.batch, view.head, view.row, view.column},
      device()};
}

const Family& Problem::family() const {
  static const std::array engines{&hopper_engine(), &skinny_engine(), &cublaslt_engine(), &portable_engine()};
  static const Family only{"matmul", engines};
  return only;
}

int Problem::size_class(const GpuInfo& gpu) const {
  // Weighing every tile takes longer than the rest of a call, and a model has few shapes.
  using Key = std::tuple<Signature, std::array<int, 8>>;
  thread_local std::array<std::pair<std::optional<Key>, int>, 61> recent;
  const Key key{signature(),
                {arguments.rows, arguments.columns, arguments.depth, arguments.matrices, device().gpu_index,
                 gpu.architecture, gpu.multiprocessors, gpu.shared_bytes_per_block}};
  auto& [known, size_class] = recent.at(
      (arguments.rows + 3ULL * arguments.columns + 7ULL * arguments.depth + traits.epilogue[0]) % recent.size());
  if (known != key) size_class = size_class_of(*this, gpu);
  known = key;
  return size_class;
}

std::string Problem::describe_for_tuning() const {
  constexpr std::array kGroupings{"", ", grouped rows", ", grouped depth"};
  return fmt::format("{} x {}{}{}{}{}{}", matmul_ops::describe(traits.a), matmul_ops::describe(traits.b),
                     sides() == 2 ? ", paired" : "", prologue ? ", with a prologue" : "",
                     kGroupings.at(traits.grouping), traits.tf32 ? ", tf32" : "",
                     traits.fast_accumulation ? ", fast accumulation" : "");
}

std::string Problem::describe() const {
  return fmt::format("{}, {} further inputs, {} outputs", describe_for_tuning(), epilogue->inputs.size(),
                     epilogue->outputs.size());
}

std::optional<TuningSizes> Problem::tuning_sizes() const {
  if (traits.batch_invariant) return std::nullopt;
  // Tokens are the depth of a weight gradient, and that is what varies.
  if (traits.a.major == device::kRowMajor && arguments.depth > 0)
    return TuningSizes{arguments.depth, {arguments.rows, arguments.columns, arguments.matrices}};
  return TuningSizes{arguments.rows, {arguments.columns, arguments.depth, arguments.matrices}};
}

std::vector<Tensor> Problem::results() const {
  std::vector<Tensor> all;
  for (int i = 0; i < std::ssize(epilogue->outputs); ++i) {
    if (epilogue->outputs[i].folding != device::kFoldedBlocks) all.push_back(output(i));
  }
  return all;
}

bool Problem::reads_results() const {
  for (const Tensor& result : results()) {
    for (const device::Strided& input : arguments.inputs) {
      if (input.data == result.data()) return true;
    }
  }
  return false;
}

}  // namespace warploom::matmul_ops
