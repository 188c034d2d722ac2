// cuBLASLt as an engine. It is column-major, so it makes the transposed result, from `b` and then `a`.
#include <map>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/matmul/choice.hpp"
#include "ops/matmul/engines.hpp"
#include "ops/matmul/library_api.hpp"
#include "runtime/driver.hpp"
#include "runtime/once_map.hpp"
#include "runtime/optional_library.hpp"

namespace warploom::matmul_ops {
namespace {

constexpr int kAlgorithms = 12;
constexpr std::size_t kWorkspaceBytes = 32 << 20, kAlignment = 256, kShapesKept = 1024, kFirstWithBlocks = 120900;

const OptionalLibrary& cublas() {
  static const OptionalLibrary library = [] {
    int version = 0;
    driver().version(&version);
    return OptionalLibrary("WARPLOOM_CUBLASLT", version >= 13000
                                                    ? std::vector<std::string>{"libcublasLt.so.13", "libcublasLt.so.12"}
                                                    : std::vector<std::string>{"libcublasLt.so.12"});
  }();
  return library;
}

void* handle_for(Device device) {
  static auto& handles = *new OnceMap<int, void*>;
  return handles.get(device.gpu_index, [] {
    void* handle = nullptr;
    cublas().check("cublasLtCreate", &handle);
    return handle;
  });
}

/// One of cuBLASLt's descriptors. `kind` is the stem of its functions' names.
class Descriptor {
 public:
  template <class... Arguments>
  explicit Descriptor(const std::string& kind, Arguments... arguments)
      : set_(cublas().symbol((kind + "SetAttribute").c_str())) {
    void* made = nullptr;
    cublas().check((kind + "Create").c_str(), &made, arguments...);
    object_.reset(made, reinterpret_cast<int (*)(void*)>(cublas().symbol((kind + "Destroy").c_str())));
  }

  template <class T>
  void set(int attribute, T value) const {
    if (const int status = reinterpret_cast<int (*)(void*, int, const void*, std::size_t)>(set_)(get(), attribute,
                                                                                                 &value, sizeof value))
      OptionalLibrary::fail_call("Setting an attribute for cuBLASLt", status);
  }

  void* get() const { return object_.get(); }

 private:
  void* set_;
  std::shared_ptr<void> object_;
};

bool is_microscaled(const FactorTraits& own) {
  const bool mxfp8 = own.is_fp8() && own.scale_type == e8m0 && own.depth_to_scale == 32;
  const bool nvfp4 = own.packing == device::kFloatNibbles && own.scale_type == e4m3 && own.depth_to_scale == 16;
  return own.tiled_scales && own.rows_to_scale == 1 && (mxfp8 || nvfp4);
}

/// Everything that depends on a call's sizes and strides.
struct Prepared {
  Descriptor operation, first, second, result;
  lt::Heuristic choice{};
  void* handle = nullptr;
};

class CublasLtLauncher final : public Launcher {
 public:
  CublasLtLauncher(const Problem& problem, const GpuInfo& gpu, Knobs& knobs)
      : traits_(problem.traits),
        form_(*problem.epilogue->affine),
        multiprocessors_(gpu.multiprocessors),
        algorithm_(knobs.choose("algorithm", 0, 0, kAlgorithms - 1)),
        needs_scalars_kernel_(!form_.scalars.empty() && (!traits_.a.is_fp8() || traits_.a.scaled)) {}

  std::vector<KernelSource> sources() const override {
    if (!needs_scalars_kernel_) return {};
    return {cublaslt_helper()};
  }

  std::size_t workspace_size(const Operation& operation) const override {
    const ContextScope scope(Gpu::of(operation.device()));
    const std::size_t own = prepared(as_problem(operation)).choice.workspace_size;
    return own == 0 && !needs_scalars_kernel_ ? 0 : own + 2 * kAlignment;
  }

  void launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
              cuda::Stream stream) const override {
    const Problem& problem = as_problem(operation);
    const Prepared& call = prepared(problem);
    set_addresses(call.operation, problem);
    auto* scratch = reinterpret_cast<float*>(round_up(reinterpret_cast<std::uintptr_t>(workspace), kAlignment));
    const std::array<float, 2> reals{1, 0};
    const std::array<int, 2> integers{1, 0};
    const auto* factors =
        problem.epilogue->sum == Expr::Type::real ? reals.data() : reinterpret_cast<const float*>(integers.data());
    if (needs_scalars_kernel_) {
      kernels[0].launch({}, std::array<void*, 3>{scalar(problem, 0), scalar(problem, 1), scratch}, stream);
      factors = scratch;
    }
    static const auto multiply =
        reinterpret_cast<int (*)(void*, void*, const void*, void*, void*, void*, void*, const void*, void*, void*,
                                 void*, void*, const void*, void*, std::size_t, cuda::Stream)>(
            cublas().symbol("cublasLtMatmul"));
    void* out = problem.arguments.outputs[0].data;
    if (const int status =
            multiply(call.handle, call.operation.get(), factors, problem.b[0].data.data(), call.first.get(),
                     problem.a.data.data(), call.second.get(), factors + 1, out, call.result.get(), out,
                     call.result.get(), &call.choice.algorithm, scratch == nullptr ? nullptr : scratch + kAlignment / 4,
                     call.choice.workspace_size, stream))
      OptionalLibrary::fail_call("cublasLtMatmul", status);
  }

  Config details(const Operation& operation) const override {
    const lt::Heuristic& choice = prepared(as_problem(operation)).choice;
    Config config{{"workspace", static_cast<int>(choice.workspace_size)}};
    int attribute = 0;
    for (const char* name : {"id", "tile", "splits", "reduction", "swizzle", "custom", "stages"})
      cublas().check("cublasLtMatmulAlgoConfigGetAttribute", &choice.algorithm, attribute++, &config[name], sizeof(int),
                     nullptr);
    return config;
  }

 private:
  void* scalar(const Problem& problem, std::size_t i) const {
    return i < form_.scalars.size() ? problem.arguments.inputs[form_.scalars[i]].data : nullptr;
  }

  void set_addresses(const Descriptor& operation, const Problem& problem) const {
    if (form_.bias) operation.set(lt::kBias, problem.arguments.inputs[*form_.bias].data);
    if (traits_.a.scaled) {
      operation.set(lt::kScaleA, problem.b[0].arguments.grid.scales.data);
      operation.set(lt::kScaleB, problem.a.arguments.grid.scales.data);
    } else if (traits_.a.is_fp8()) {
      operation.set(lt::kScaleA, scalar(problem, 0));
      operation.set(lt::kScaleB, scalar(problem, 1));
    }
  }

  static Descriptor layout(const device::Strided& view, DType type, bool along_depth, std::int64_t rows,
                           std::int64_t depth, int matrices) {
    const std::int64_t length = along_depth ? depth : rows, lines = along_depth ? rows : depth,
                       per_element = type == u8 ? 2 : 1;
    const std::int64_t step =
        lines == 1 ? round_up<std::int64_t>(length, 32) : (along_depth ? view.row : view.column) * per_element;
    Descriptor made("cublasLtMatrixLayout", lt::data_type(type), length, lines, step);
    made.set(lt::kBatchCount, matrices);
    made.set(lt::kBatchStride, std::int64_t{view.head * per_element});
    return made;
  }

  Prepared prepare(const Problem& problem) const {
    const RelaxedCaptureScope relaxed;
    const device::ProductArguments& args = problem.arguments;
    const bool integers = traits_.a.type == i8;
    const bool a_plain = traits_.a.major == device::kDepthMajor, b_plain = traits_.b.major == device::kDepthMajor;
    Prepared call{
        Descriptor("cublasLtMatmulDesc",
                   integers       ? lt::kCompute32I
                   : traits_.tf32 ? lt::kComputeTf32
                                  : lt::kCompute32F,
                   lt::data_type(integers ? i32 : f32)),
        layout(problem.b[0].arguments.view, traits_.b.type, b_plain, args.columns, args.depth, args.matrices),
        layout(problem.a.arguments.view, traits_.a.type, a_plain, args.rows, args.depth, args.matrices),
        layout(args.outputs[0], problem.epilogue->outputs[0].dtype, true, args.rows, args.columns, args.matrices),
        {},
        handle_for(problem.device())};
    call.operation.set(lt::kTransposeA, b_plain ? 1 : 0);
    call.operation.set(lt::kTransposeB, a_plain ? 0 : 1);
    if (multiprocessors_ < gpu_info(problem.device()).multiprocessors)
      call.operation.set(lt::kMultiprocessors, multiprocessors_);
    if (form_.bias) call.operation.set(lt::kEpilogue, lt::kAddBias);
    if (needs_scalars_kernel_) call.operation.set(lt::kPointerMode, lt::kOnDevice);
    if (traits_.a.is_fp8() && traits_.fast_accumulation) call.operation.set(lt::kFastAccumulation, std::int8_t{1});
    if (traits_.a.scaled) {
      const int mode = traits_.has_library_blocks ? lt::kScalesOf128
                       : traits_.a.is_fp8()       ? lt::kScalesOf32
                                                  : lt::kScalesOf16;
      call.operation.set(lt::kScaleModeA, traits_.has_library_blocks ? lt::kScalesOfSquares : mode);
      call.operation.set(lt::kScaleModeB, mode);
    }
    set_addresses(call.operation, problem);

    const Descriptor preference("cublasLtMatmulPreference");
    preference.set(lt::kMostWorkspace, kWorkspaceBytes);
    preference.set(lt::kReductionSchemes, lt::kReduceInComputeType);
    for (int attribute = lt::kFirstAlignment; attribute <= lt::kLastAlignment; ++attribute)
      preference.set(attribute, 16U);
    std::array<lt::Heuristic, kAlgorithms> found{};
    int count = 0;
    const int status = cublas().call("cublasLtMatmulAlgoGetHeuristic", call.handle, call.operation.get(),
                                     call.first.get(), call.second.get(), call.result.get(), call.result.get(),
                                     preference.get(), algorithm_ + 1, found.data(), &count);
    if (status != 0 || count == 0)
      reject("cuBLASLt has no algorithm for {} x {} x {} ({})", args.rows, args.columns, args.depth,
             problem.describe());
    call.choice = found.at(count - 1);
    return call;
  }

  /// Addresses are written into a descriptor, so each thread has its own.
  const Prepared& prepared(const Problem& problem) const {
    using Key = std::tuple<Signature, std::array<std::int64_t, 16>>;
    thread_local std::map<Key, Prepared> known;
    const device::ProductArguments& args = problem.arguments;
    const device::Strided &a = problem.a.arguments.view, &b = problem.b[0].arguments.view, &out = args.outputs[0];
    const Key key{problem.signature(),
                  {problem.device().gpu_index, algorithm_, multiprocessors_, args.rows, args.columns, args.depth,
                   args.matrices, a.head, a.row, a.column, b.head, b.row, b.column, out.head, out.row}};
    if (const auto found = known.find(key); found != known.end()) return found->second;
    if (known.size() == kShapesKept) known.clear();
    return known.emplace(key, prepare(problem)).first->second;
  }

  Traits traits_;
  Epilogue::Affine form_;
  int multiprocessors_, algorithm_;
  bool needs_scalars_kernel_;
};

bool types_suit(const Problem& problem, const GpuInfo& gpu) {
  const FactorTraits &a = problem.traits.a, &b = problem.traits.b;
  const DType out = problem.epilogue->outputs[0].dtype;
  const Epilogue::Affine& form = *problem.epilogue->affine;
  if (is_floating(a.type))
    return !a.scaled && !b.scaled && a.type == b.type && (out == a.type || (out == f32 && !form.bias));
  if (a.major != device::kDepthMajor || b.major != device::kDepthMajor || !problem.traits.has_whole_chunks)
    return false;
  if (a.type == i8) return b.type == i8 && !a.scaled && !b.scaled && out == i32 && !form.bias && form.scalars.empty();
  if (!is_floating(out) || (form.bias && out == f32) || (a.type == e5m2 && b.type == e5m2)) return false;
  if (!a.scaled && !b.scaled) return a.is_fp8() && b.is_fp8() && gpu.architecture >= 89;
  if (problem.traits.has_library_blocks) {
    return gpu.architecture == 90 && a.is_fp8() && b.is_fp8() && !form.bias && form.scalars.empty() &&
           !problem.traits.fast_accumulation && cublas().exists() &&
           cublas().call<std::size_t>("cublasLtGetVersion") >= kFirstWithBlocks;
  }
  return gpu.architecture >= 100 && is_microscaled(a) && is_microscaled(b) && a.bits() == b.bits();
}

class CublasLtEngine final : public Engine {
 public:
  std::string_view name() const override { return "cublaslt"; }
  bool suits(int size_class) const override { return engine_of(size_class) == EngineName::kCublasLt; }
  std::string library() const override {
    return fmt::format("cuBLASLt {}", cublas().call<std::size_t>("cublasLtGetVersion"));
  }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& gpu) const override {
    const Problem& problem = as_problem(operation);
    const Traits& traits = problem.traits;
    if (!problem.device().is_gpu() || problem.device().is_target() ||
        gpu.shared_bytes_per_block < gpu_info(problem.device()).shared_bytes_per_block)
      return "cannot keep to a target or a limit on shared memory";
    if (traits.batch_invariant) return "is not batch-invariant";
    if (!traits.is_one_plain_batch) return "takes one plain batch";
    if (!problem.epilogue->affine || problem.prologue) return "can only scale and add a bias";
    const std::optional<int> bias = problem.epilogue->affine->bias;
    if (traits.a.major == device::kAnyStrides || traits.b.major == device::kAnyStrides || traits.aligned_outputs != 1 ||
        (bias && !traits.has_aligned_bias))
      return "needs addresses and strides in whole 16 bytes";
    if (!types_suit(problem, gpu)) return "does not take these types";
    if (!cublas().exists()) return "is not installed";
    return std::nullopt;
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    return std::make_unique<CublasLtLauncher>(as_problem(operation), gpu, knobs);
  }

  std::vector<Config> alternatives(const Operation& /*operation*/, const GpuInfo& /*gpu*/,
                                   std::span<const Knob> /*usual*/) const override {
    std::vector<Config> configs;
    for (int algorithm = 1; algorithm < kAlgorithms; ++algorithm) configs.push_back({{"algorithm", algorithm}});
    return configs;
  }
};

}  // namespace

KernelSource cublaslt_helper() { return {"matmul_scalars", "ops/matmul/scalars_kernel.cuh"}; }

const Engine& cublaslt_engine() {
  static const CublasLtEngine engine;
  return engine;
}

}  // namespace warploom::matmul_ops
