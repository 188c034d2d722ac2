// Checks sparse weights, and fits any input to what cuSPARSELt takes. On the CPU the bytes are the pruned matrix.
#include "core/arithmetic.hpp"
#include "core/checker.hpp"
#include "named/recipes.hpp"
#include "ops/matmul/sparse.hpp"
#include "runtime/gpu.hpp"
#include "runtime/scratch.hpp"

namespace warploom {
namespace {

std::int64_t size_on(const Checker& check, const SparseWeight& weight, Device device) {
  const bool has_shape = weight.rows > 0 && weight.columns > 0 && weight.rows % 32 == 0 && weight.columns % 32 == 0;
  if (!has_shape || (weight.dtype != f16 && weight.dtype != bf16 && weight.dtype != i8)) {
    check.refuse("the weight is {} [{}, {}]; expected float16, bfloat16 or int8, and sizes that are multiples of 32",
                 name_of(weight.dtype), weight.rows, weight.columns);
  }
  return device.is_gpu() ? matmul_ops::compressed_size(weight, device)
                         : Tensor(nullptr, u8, {weight.rows, weight.columns, size_of(weight.dtype)}).element_count();
}

SparseWeight describe(const Checker& check, const Tensor& bytes, const Tensor& weight) {
  if (weight.rank() != 2) check.expected("weight", weight, "a matrix");
  return {bytes, weight.dtype(), weight.size(0), weight.size(1)};
}

void check_bytes(const Checker& check, const SparseWeight& weight, Device device) {
  check.output("the sparse weight", weight.bytes, u8, {size_on(check, weight, device)});
  if (!has_aligned_rows(weight.bytes, 16))
    check.expected("the sparse weight", weight.bytes, "contiguous bytes at a multiple of 16");
}

Tensor matrix_at(void* address, const SparseWeight& weight, Device device) {
  return {address, weight.dtype, {weight.rows, weight.columns}, device};
}

void copy(const Tensor& out, const Tensor& x, Stream stream) {
  named::Call({.operation = "copy"}).in("matrix", x).out("out", out).run(stream);
}

}  // namespace

std::int64_t sparse_weight_size(const Tensor& weight) {
  const Checker check("sparsify", weight.device());
  return size_on(check, describe(check, {}, weight), weight.device());
}

SparseWeight sparsify(const Tensor& bytes, const Tensor& weight, Stream stream) {
  const Device device = weight.device();
  const Checker check("sparsify", device);
  const SparseWeight sparse = describe(check, bytes, weight);
  check_bytes(check, sparse, device);
  if (!device.is_gpu()) {
    prune(matrix_at(bytes.data(), sparse, device), weight);
    return sparse;
  }
  const ContextScope scope(Gpu::of(device));
  const Scratch pruned(weight.element_count() * size_of(weight.dtype()), device, stream);
  prune(matrix_at(pruned.data(), sparse, device), weight, stream);
  matmul_ops::compress(sparse, matrix_at(pruned.data(), sparse, device), stream);
  return sparse;
}

void sparse_linear(const Tensor& out, const Tensor& x, const SparseWeight& weight, Stream stream) {
  const Device device = x.device();
  const Checker check("sparse_linear", device);
  check_bytes(check, weight, device);
  const std::int64_t rows = x.rank() == 0 ? 0 : x.size(0);
  check.input("x", x, {weight.dtype}, {rows, weight.columns});
  check.output("out", out, weight.dtype == i8 ? i32 : weight.dtype, {rows, weight.rows});
  check.outputs_apart({{"out", &out}}, {{"x", &x}, {"the sparse weight", &weight.bytes}});
  if (!device.is_gpu()) return linear(out, x, matrix_at(weight.bytes.data(), weight, device));
  if (rows == 0) return;

  // The rows that pad a copy hold anything, and reach no result.
  const ContextScope scope(Gpu::of(device));
  const std::int64_t padded = round_up(rows, matmul_ops::kSparseRows);
  const auto spare_bytes = [&](const Tensor& own) -> std::size_t {
    return padded == rows && own.stride(0) == own.size(1) && has_aligned_rows(own, 16)
               ? 0
               : padded * own.size(1) * size_of(own.dtype());
  };
  const Scratch left(spare_bytes(x), device, stream), result(spare_bytes(out), device, stream);
  const auto fitted = [&](const Tensor& own, const Scratch& spare) {
    return spare.data() == nullptr ? own : Tensor(spare.data(), own.dtype(), {padded, own.size(1)}, device);
  };
  if (left.data() != nullptr) copy(fitted(x, left).slice(0, 0, rows), x, stream);
  matmul_ops::multiply_sparse(fitted(out, result), fitted(x, left), weight, stream);
  if (result.data() != nullptr) copy(out, fitted(out, result).slice(0, 0, rows), stream);
}

}  // namespace warploom
