#include "ops/matmul/sparse.hpp"

#include <map>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/matmul/library_api.hpp"
#include "plan/built_plan.hpp"
#include "runtime/once_map.hpp"
#include "runtime/optional_library.hpp"
#include "runtime/scratch.hpp"

namespace warploom::matmul_ops {
namespace {

constexpr int kColumnMajor = 1, kRowMajor = 2, kComputeIntegers = 0, kComputeFloats = 2, kConfigId = 0,
              kConfigCount = 1;
constexpr std::size_t kAlignment = 256, kShapesKept = 256;

/// Large enough for any release's handle, descriptor or plan.
struct alignas(16) Opaque {
  std::array<std::byte, 16384> bytes{};
};

const OptionalLibrary& cusparse() {
  static const OptionalLibrary library("WARPLOOM_CUSPARSELT", {"libcusparseLt.so.0"});
  if (!library.exists()) {
    fail(ErrorKind::unavailable,
         "2:4 sparsity on a GPU needs cuSPARSELt. Install it with `pip install nvidia-cusparselt-cu13`, or set "
         "WARPLOOM_CUSPARSELT to the library's path.");
  }
  return library;
}

const Opaque* handle_for(Device device) {
  static auto& handles = *new OnceMap<int, std::unique_ptr<Opaque>>;
  return handles
      .get(device.gpu_index,
           [] {
             auto handle = std::make_unique<Opaque>();
             cusparse().check("cusparseLtInit", handle.get());
             return handle;
           })
      .get();
}

/// The weight is the left factor, so the result is made transposed. Its parts point to each other.
class SparsePlan {
 public:
  SparsePlan(const SparseWeight& weight, Device device, std::int64_t rows, int algorithm) {
    const RelaxedCaptureScope relaxed;
    handle = handle_for(device);
    const OptionalLibrary& api = cusparse();
    const int type = lt::data_type(weight.dtype), integers = weight.dtype == i8;
    api.check("cusparseLtStructuredDescriptorInit", handle, &weight_, weight.rows, weight.columns, weight.columns, 16U,
              type, kRowMajor, 0);
    api.check("cusparseLtDenseDescriptorInit", handle, &x_, rows, weight.columns, weight.columns, 16U, type, kRowMajor);
    api.check("cusparseLtDenseDescriptorInit", handle, &out_, weight.rows, rows, weight.rows, 16U,
              integers != 0 ? lt::data_type(i32) : type, kColumnMajor);
    api.check("cusparseLtMatmulDescriptorInit", handle, &product_, 0, 1, &weight_, &x_, &out_, &out_,
              integers != 0 ? kComputeIntegers : kComputeFloats);
    api.check("cusparseLtMatmulAlgSelectionInit", handle, &selection_, &product_, 0);
    api.check("cusparseLtMatmulAlgGetAttribute", handle, &selection_, kConfigCount, &algorithms, sizeof algorithms);
    if (algorithm < algorithms)
      api.check("cusparseLtMatmulAlgSetAttribute", handle, &selection_, kConfigId, &algorithm, sizeof algorithm);
    api.check("cusparseLtMatmulPlanInit", handle, &plan, &product_, &selection_);
    api.check("cusparseLtMatmulGetWorkspace", handle, &plan, &workspace_size);
  }

  ~SparsePlan() {
    destroy_plan_(&plan);
    destroy_selection_(&selection_);
    for (const Opaque* matrix : {&weight_, &x_, &out_}) destroy_matrix_(matrix);
  }

  SparsePlan(const SparsePlan&) = delete;
  SparsePlan& operator=(const SparsePlan&) = delete;

  /// The GPU's context must be current.
  static const SparsePlan& of(const SparseWeight& weight, Device device, std::int64_t rows, int algorithm = 0) {
    // Never destroyed, since the driver may be gone by then.
    thread_local auto& known =
        *new std::map<std::tuple<int, DType, std::int64_t, std::int64_t, std::int64_t, int>, SparsePlan>;
    const std::tuple key(device.gpu_index, weight.dtype, weight.rows, weight.columns, rows, algorithm);
    if (known.size() == kShapesKept && !known.contains(key)) known.clear();
    return known.try_emplace(key, weight, device, rows, algorithm).first->second;
  }

  const Opaque* handle = nullptr;
  Opaque plan;
  std::size_t workspace_size = 0;
  int algorithms = 0;

 private:
  using Destroy = int (*)(const Opaque*);
  static Destroy destroyer(const char* name) { return reinterpret_cast<Destroy>(cusparse().symbol(name)); }

  Destroy destroy_plan_ = destroyer("cusparseLtMatmulPlanDestroy"),
          destroy_selection_ = destroyer("cusparseLtMatmulAlgSelectionDestroy"),
          destroy_matrix_ = destroyer("cusparseLtMatDescriptorDestroy");
  Opaque weight_, x_, out_, product_, selection_;
};

void* aligned(void* memory) {
  return reinterpret_cast<void*>(round_up(reinterpret_cast<std::uintptr_t>(memory), kAlignment));
}

class SparseProblem final : public Operation {
 public:
  SparseProblem(const Tensor& result, const Tensor& input, const SparseWeight& sparse)
      : out(result), x(input), weight(sparse) {}

  const Family& family() const override;
  Device device() const override { return x.device(); }
  Signature signature() const override { return Signature(weight.dtype); }
  /// Whether tiles of 256 x 128 fill the GPU.
  int size_class(const GpuInfo& gpu) const override {
    return x.size(0) >= 256 && out.element_count() >= std::int64_t{gpu.multiprocessors} << 15 ? 1 : 0;
  }
  std::string describe() const override { return std::string(name_of(weight.dtype)); }
  bool empty() const override { return out.element_count() == 0; }
  void run_reference() const override { reject("sparse_linear: cuSPARSELt takes no CPU tensors"); }
  std::optional<TuningSizes> tuning_sizes() const override {
    return TuningSizes{x.size(0), {weight.rows, weight.columns, 1}};
  }
  std::vector<Tensor> results() const override { return {out}; }

  const SparsePlan& plan(int algorithm) const {
    const ContextScope scope(Gpu::of(device()));
    return SparsePlan::of(weight, device(), x.size(0), algorithm);
  }

  Tensor out, x;
  SparseWeight weight;
};

class SparseLauncher final : public Launcher {
 public:
  explicit SparseLauncher(int algorithm) : algorithm_(algorithm) {}

  std::vector<KernelSource> sources() const override { return {}; }

  std::size_t workspace_size(const Operation& operation) const override {
    return static_cast<const SparseProblem&>(operation).plan(algorithm_).workspace_size + kAlignment;
  }

  void launch(const Operation& operation, std::span<const Kernel> /*kernels*/, void* workspace,
              cuda::Stream stream) const override {
    const auto& problem = static_cast<const SparseProblem&>(operation);
    const SparsePlan& plan = problem.plan(algorithm_);
    const float one = 1, zero = 0;
    cusparse().check("cusparseLtMatmul", plan.handle, &plan.plan, &one, problem.weight.bytes.data(), problem.x.data(),
                     &zero, problem.out.data(), problem.out.data(), aligned(workspace), &stream, 1);
  }

 private:
  int algorithm_;
};

class SparseEngine final : public Engine {
 public:
  std::string_view name() const override { return "cusparselt"; }

  std::string library() const override {
    std::array<int, 3> version{};
    for (int part = 0; part < 3; ++part) cusparse().check("cusparseLtGetProperty", part, &version.at(part));
    return fmt::format("cuSPARSELt {}", fmt::join(version, "."));
  }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& gpu) const override {
    const GpuInfo& whole = gpu_info(operation.device());
    if (gpu.architecture < 80) return "needs Ampere or later";
    if (gpu.multiprocessors < whole.multiprocessors || gpu.shared_bytes_per_block < whole.shared_bytes_per_block)
      return "cannot keep to a limit";
    return std::nullopt;
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    // Releases number their algorithms differently, so what was measured holds for one.
    const bool is_measured = gpu.architecture == 90 && library().starts_with("cuSPARSELt 0.8.") &&
                             static_cast<const SparseProblem&>(operation).weight.dtype != i8;
    return std::make_unique<SparseLauncher>(
        knobs.choose("algorithm", is_measured && operation.size_class(gpu) == 1 ? 17 : 0, 0, 1023));
  }

  std::vector<Config> alternatives(const Operation& operation, const GpuInfo& /*gpu*/,
                                   std::span<const Knob> /*usual*/) const override {
    std::vector<Config> configs(static_cast<const SparseProblem&>(operation).plan(0).algorithms);
    for (int algorithm = 0; Config & config : configs) config["algorithm"] = algorithm++;
    return configs;
  }
};

const Family& SparseProblem::family() const {
  static const SparseEngine engine;
  static const std::array<const Engine*, 1> engines{&engine};
  static const Family only{"sparse_linear", engines};
  return only;
}

/// Of the compressed weight, and of the scratch memory that making it takes.
std::array<std::size_t, 2> compression_sizes(const SparsePlan& plan) {
  std::array<std::size_t, 2> sizes{};
  cusparse().check("cusparseLtSpMMACompressedSize", plan.handle, &plan.plan, sizes.data(), &sizes[1]);
  return sizes;
}

}  // namespace

std::int64_t compressed_size(const SparseWeight& weight, Device device) {
  const ContextScope scope(Gpu::of(device));
  return static_cast<std::int64_t>(compression_sizes(SparsePlan::of(weight, device, kSparseRows))[0]);
}

void compress(const SparseWeight& weight, const Tensor& pruned, Stream stream) {
  const ContextScope scope(Gpu::of(pruned.device()));
  const SparsePlan& plan = SparsePlan::of(weight, pruned.device(), kSparseRows);
  const Scratch scratch(compression_sizes(plan)[1] + kAlignment, pruned.device(), stream);
  cusparse().check("cusparseLtSpMMACompress", plan.handle, &plan.plan, pruned.data(), weight.bytes.data(),
                   aligned(scratch.data()), stream.handle);
}

void multiply_sparse(const Tensor& out, const Tensor& x, const SparseWeight& weight, Stream stream) {
  run_eagerly(SparseProblem(out, x, weight), stream);
}

}  // namespace warploom::matmul_ops
