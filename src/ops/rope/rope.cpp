#include "ops/rope/new_tokens.hpp"
#include "plan/built_plan.hpp"
#include "plan/single_kernel.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom {
namespace {

using namespace rope_ops;

class RopeOperation final : public SingleKernelOperation {
 public:
  RopeOperation(const Tensor& out, const Tensor& x, const Rope& rope, const RopeOptions& options) : out_(out) {
    const Checker check(family().name, x.device());
    check_activation_type(check, "x", x);
    check_token_shape(check, "x", x, options.cu_seqlens || rope.positions, "cu_seqlens or positions");
    if (options.cu_seqlens && x.rank() == 4)
      check.expected("x", x, "[token, head, channel], since cu_seqlens is given");
    check.output("out", out, x.dtype(), x.shape());
    check.outputs_apart({{"out", &out}}, {{"x", &x}});
    const int sequences = count_sequences(check, x, "cu_seqlens", options.cu_seqlens);
    if (options.starts) check.input("starts", *options.starts, {i32}, {sequences});
    if (rope.scaling == RopeScaling::dynamic && x.rank() == 3 && !options.cu_seqlens) {
      check.refuse("dynamic scaling needs each sequence's length; expected cu_seqlens, or bases in its place");
    }
    const CheckedRope checked(check, rope, x, sequences);
    traits_ = {checked.shape, static_cast<std::uint16_t>(x.size(-1)), static_cast<std::uint16_t>(x.dtype())};
    arguments_ = {token_batch(x, sequences, options.cu_seqlens, options.starts),
                  {by_position(with_rank(x, 4)), {}, static_cast<int>(x.size(-2))},
                  by_position(with_rank(out, 4)),
                  checked.arguments};
    traits_.shape.strided = x.stride(-1) != 1 || !has_aligned_rows(out, 2 * size_of(out.dtype()));
    arguments_.rope.backward = options.backward ? 1 : 0;
    if (!empty()) arguments_.tokens.error_flag = index_error_flag(device());
  }

  const Family& family() const override {
    static const Family family = family_named("apply_rope");
    return family;
  }

  Device device() const override { return out_.device(); }
  Signature signature() const override { return Signature(traits_); }
  std::string describe() const override {
    return fmt::format("{}, {} of {} channels", name_of(out_.dtype()), traits_.shape.channels, traits_.channels);
  }
  bool empty() const override { return out_.element_count() == 0; }
  void run_reference() const override {
    rotate_reference(out_.dtype(), traits_.channels, traits_.shape, false, arguments_);
  }
  KernelSource source() const override { return rotate_source(out_.dtype(), traits_.channels, traits_.shape, false); }

  void launch(const Kernel& kernel, cuda::Stream stream) const override {
    launch_rotate(kernel, arguments_, device(), stream);
  }

 private:
  struct {
    device::TokenTraits shape;
    std::uint16_t channels, type;
  } traits_{};
  Tensor out_;
  device::RotateArguments arguments_{};
};

}  // namespace

void apply_rope(const Tensor& out, const Tensor& x, const Rope& rope, const RopeOptions& options, Stream stream) {
  run_eagerly(RopeOperation(out, x, rope, options), stream);
}

}  // namespace warploom
