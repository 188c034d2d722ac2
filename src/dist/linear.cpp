// Products whose chunks travel while other chunks are multiplied.
#include <numeric>

#include "core/arithmetic.hpp"
#include "dist/step.hpp"
#include "named/recipes.hpp"
#include "warploom/distributed.hpp"

namespace warploom {
namespace {

using namespace dist;
using enum Transfer::Kind;

/// Chunks are whole tiles, and whole blocks of scales.
constexpr std::int64_t kChunkRows = 128;

template <class Visit>
void for_each_part(Factor<Tensor>& x, const Visit& visit) {
  visit(x.data);
  for (std::optional<Tensor>* part : {&x.scales, &x.zeros, &x.tensor_scale}) {
    if (*part) visit(**part);
  }
}

std::vector<Tensor> parts_of(Factor<Tensor> x) {
  std::vector<Tensor> parts;
  for_each_part(x, [&](const Tensor& part) { parts.push_back(part); });
  return parts;
}

std::string terms_of_factor(const Factor<Tensor>& x) {
  const FactorFormat& format = x.format;
  std::string terms;
  for (const Tensor& part : parts_of(x)) terms += (terms.empty() ? "" : " with ") + terms_of(part);
  if (format == FactorFormat{}) return terms;
  return fmt::format("{} in format {}", terms,
                     std::tuple(static_cast<int>(format.packing), format.block_rows, format.block_columns,
                                format.tiled_scales, format.tensor_scale_per_row));
}

void expect_matrices(const char* operation, std::initializer_list<std::pair<const char*, Tensor>> tensors) {
  for (const auto& [name, x] : tensors) {
    if (x.rank() != 2) reject("{}: {} is {}; expected a matrix", operation, name, to_string(x));
  }
}

void expect_residual(const char* operation, const std::optional<Tensor>& x, const Tensor& out) {
  if (x) expect_shape(operation, "residual", *x, out.shape());
}

/// A chunk has to start at a multiple of this many rows.
std::int64_t row_unit(const Factor<Tensor>& x) {
  return x.scales ? std::max(x.format.block_rows, 1) * (x.format.tiled_scales ? kChunkRows : 1) : 1;
}

Factor<Tensor> rows_of(Factor<Tensor> x, std::int64_t begin, std::int64_t end) {
  const std::int64_t block = x.format.block_rows, unit = row_unit(x);
  x.data = x.data.slice(0, begin, end);
  for (std::optional<Tensor>* part : {&x.scales, &x.zeros}) {
    if (*part && block != 0) *part = (*part)->slice(0, begin / block, round_up(end, unit) / block);
  }
  if (x.tensor_scale && x.format.tensor_scale_per_row) x.tensor_scale = x.tensor_scale->slice(0, begin, end);
  return x;
}

/// One of `count` equal runs of rows.
Tensor share(const Tensor& x, int index, int count) {
  return x.slice(0, x.size(0) / count * index, x.size(0) / count * (index + 1));
}

/// Each rank's `x` goes round the ring, into the room that `room_for` gives it. `use` runs beside the next transfer.
void pass_round(Step& step, const std::function<Factor<Tensor>(int rank)>& room_for,
                const std::function<void(int rank)>& use) {
  step.share_multiprocessors();
  for (int turn = 0; turn < step.size(); ++turn) {
    std::vector<Transfer> transfers;
    if (turn + 1 < step.size()) {
      const std::vector<Tensor> held = parts_of(room_for(step.peer(-turn))),
                                next = parts_of(room_for(step.peer(-turn - 1)));
      for (std::size_t i = 0; i < held.size(); ++i)
        transfers.push_back({exchange, next[i], held[i], step.peer(1), step.peer(-1)});
    }
    Pending pending = step.start(transfers);
    use(step.peer(-turn));
    pending.wait();
  }
}

void sum_parts(const Tensor& out, const Tensor& parts, Stream stream, const std::optional<Tensor>& scales = {},
               const ReducedLinearOptions& options = {}) {
  named::Call({.operation = "sum_of_parts"})
      .in("parts", parts)
      .in("scales", scales)
      .in("bias", options.bias)
      .in("residual", options.residual)
      .out("out", out)
      .run(stream);
}

void parameter_gradients(const LayerGradients& gradients, const Tensor& grad, const Tensor& x, Stream stream) {
  if (gradients.weight) matmul(*gradients.weight, grad.transpose(0, 1), x, {}, stream);
  if (gradients.bias) sum_parts(*gradients.bias, grad, stream);
}

std::string terms_of_backward(const char* operation, const LayerGradients& gradients, const Tensor& shared) {
  if (gradients.residual) reject("{}: the gradient of a residual is wanted; it is grad itself", operation);
  return fmt::format("{}, for x: {}, for the weight: {}", terms_of(shared), gradients.x.has_value(),
                     gradients.weight.has_value());
}

}  // namespace

void all_gather_linear(const Communicator& ranks, const Tensor& out, const Factor<Tensor>& x,
                       const Factor<Tensor>& weight, const LinearOptions& options, Stream stream) {
  constexpr const char* kName = "all_gather_linear";
  expect_matrices(kName, {{"out", out}, {"x", x.data}, {"weight", weight.data}});
  expect_shape(kName, "out", out, {x.data.size(0) * ranks.size(), out.size(1)});
  expect_residual(kName, options.residual, out);
  if (const auto& saved = options.preactivation)
    expect_shape(kName, "preactivation", *saved, {out.size(0), weight.data.size(0)});
  Step step(ranks, kName, out, terms_of_factor(x), stream);
  // One is multiplied and sent on while the other fills.
  std::array<Factor<Tensor>, 2> rooms{x, x};
  for_each_part(rooms[0], [&](Tensor& part) { part = step.staged_copy(part); });
  for_each_part(rooms[1], [&](Tensor& part) { part = step.stage_like(part); });
  const auto room_for = [&](int rank) { return rooms[step.peer(-rank) % 2]; };
  pass_round(step, room_for, [&](int rank) {
    LinearOptions own = options;
    for (std::optional<Tensor>* rows : {&own.residual, &own.preactivation}) {
      if (*rows) *rows = share(**rows, rank, step.size());
    }
    linear(share(out, rank, step.size()), room_for(rank), weight, own, stream);
  });
}

void linear_reduce_scatter(const Communicator& ranks, const Tensor& out, const Factor<Tensor>& x,
                           const Factor<Tensor>& weight, const ReducedLinearOptions& options, Stream stream) {
  constexpr const char* kName = "linear_reduce_scatter";
  expect_matrices(kName, {{"out", out}, {"x", x.data}, {"weight", weight.data}});
  const std::int64_t rows = out.size(0), count = ranks.size();
  expect_shape(kName, "x", x.data, {rows * count, x.data.size(1)});
  expect_residual(kName, options.residual, out);
  if (count > 1 && rows % row_unit(x) != 0)
    reject("{}: a rank gets {} rows; expected a multiple of {}, which share scales", kName, rows, row_unit(x));
  const bool is_coded = options.fp8_payload;
  Step step(ranks, kName, out, terms_of(out) + (is_coded ? " as FP8" : ""), stream);
  // The first slots are what each rank sent here. Two more take turns to hold what leaves.
  const Tensor values = step.stage(is_coded ? e4m3 : out.dtype(), {count + 2, rows, out.size(1)}),
               scales = step.stage(f32, {count + 2, is_coded ? rows : 0, 1});
  step.share_multiprocessors();
  Pending previous;
  // Our own rows come last, and hide the last transfer.
  for (int turn = 1; turn <= count; ++turn) {
    const int owner = step.peer(turn), sender = step.peer(-turn);
    const std::int64_t slot = turn == count ? owner : count + turn % 2;
    const Tensor product = values.select(0, slot);
    const Quantized<Tensor> codes{{.granularity = Granularity::row}, product, scales.select(0, slot)};
    linear(is_coded ? Destination(codes) : Destination(product), rows_of(x, owner * rows, (owner + 1) * rows), weight,
           {.product = options.product}, stream);
    previous.wait();
    if (turn == count) break;
    std::vector<Transfer> transfers{{exchange, values.select(0, sender), product, owner, sender}};
    if (is_coded) transfers.push_back({exchange, scales.select(0, sender), codes.scales, owner, sender});
    previous = step.start(transfers);
  }
  sum_parts(out, values.slice(0, 0, count), stream, is_coded ? std::optional(scales.slice(0, 0, count)) : std::nullopt,
            options);
}

void linear_all_reduce(const Communicator& ranks, const Tensor& out, const Factor<Tensor>& x,
                       const Factor<Tensor>& weight, const ReducedLinearOptions& options, Stream stream) {
  constexpr const char* kName = "linear_all_reduce";
  expect_matrices(kName, {{"out", out}, {"x", x.data}, {"weight", weight.data}});
  const std::int64_t rows = out.size(0), unit = std::lcm(kChunkRows, row_unit(x));
  expect_shape(kName, "x", x.data, {rows, x.data.size(1)});
  expect_residual(kName, options.residual, out);
  expect_row_major(kName, "out", out);
  if (options.fp8_payload) reject("{}: fp8_payload is set; only linear_reduce_scatter has it", kName);
  const std::int64_t chunk = round_up(divide_up<std::int64_t>(rows, ranks.state().options.chunks), unit);
  Step step(ranks, kName, out, fmt::format("{} in chunks of {}", terms_of(out), chunk), stream);
  if (chunk < rows) step.share_multiprocessors();
  std::vector<Pending> all;
  for (std::int64_t begin = 0; begin < rows; begin += chunk) {
    const std::int64_t end = std::min(begin + chunk, rows);
    const Tensor part = out.slice(0, begin, end);
    LinearOptions own{.product = options.product};
    if (step.rank() == 0) own.bias = options.bias;
    if (step.rank() == 0 && options.residual) own.residual = options.residual->slice(0, begin, end);
    linear(part, rows_of(x, begin, end), weight, own, stream);
    all.push_back(step.start({{sum, part, part}}));
  }
  for (Pending& pending : all) pending.wait();
}

void all_gather_linear_backward(const Communicator& ranks, const LayerGradients& gradients, const Tensor& grad,
                                const Tensor& x, const Tensor& weight, Stream stream) {
  constexpr const char* kName = "all_gather_linear_backward";
  expect_matrices(kName, {{"grad", grad}, {"x", x}, {"weight", weight}});
  expect_shape(kName, "grad", grad, {x.size(0) * ranks.size(), weight.size(0)});
  expect_shape(kName, "weight", weight, {weight.size(0), x.size(1)});
  if (gradients.x) expect_shape(kName, "the gradient of x", *gradients.x, x.shape());
  Step step(ranks, kName, x, terms_of_backward(kName, gradients, x), stream);
  const Dims whole{grad.size(0), x.size(1)};
  const Tensor gathered = step.stage(x.dtype(), whole), partial = step.stage(x.dtype(), whole),
               own = step.stage_like(x);
  step.share_multiprocessors();
  // Each transfer has the other gradient's product to hide under.
  Pending gathering = gradients.weight ? step.start({{all_gather, gathered, step.staged_copy(x)}}) : Pending();
  if (gradients.x) matmul(partial, grad, weight, {}, stream);
  gathering.wait();
  Pending reducing = gradients.x ? step.start({{reduce_scatter, own, partial}}) : Pending();
  parameter_gradients(gradients, grad, gathered, stream);
  reducing.wait();
  if (gradients.x) step.copy(*gradients.x, own);
}

void linear_reduce_scatter_backward(const Communicator& ranks, const LayerGradients& gradients, const Tensor& grad,
                                    const Tensor& x, const Tensor& weight, Stream stream) {
  constexpr const char* kName = "linear_reduce_scatter_backward";
  expect_matrices(kName, {{"grad", grad}, {"x", x}, {"weight", weight}});
  expect_shape(kName, "x", x, {grad.size(0) * ranks.size(), weight.size(1)});
  expect_shape(kName, "weight", weight, {grad.size(1), x.size(1)});
  if (gradients.x) expect_shape(kName, "the gradient of x", *gradients.x, x.shape());
  Step step(ranks, kName, x, terms_of_backward(kName, gradients, grad), stream);
  const Tensor gathered = step.stage(grad.dtype(), {x.size(0), grad.size(1)});
  const auto room_for = [&](int rank) { return share(gathered, rank, step.size()); };
  step.copy(room_for(step.rank()), grad);
  pass_round(step, room_for, [&](int rank) {
    if (gradients.x) matmul(share(*gradients.x, rank, step.size()), room_for(rank), weight, {}, stream);
  });
  parameter_gradients(gradients, gathered, x, stream);
}

}  // namespace warploom
