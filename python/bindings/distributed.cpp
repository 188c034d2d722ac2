// Operations across ranks. Python allocates the results, and gives them as arguments.
#include "warploom/distributed.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "call.hpp"
#include "formats.hpp"

namespace warploom::python {
namespace {

/// A transport on the CPU that is written in Python.
class HostTransport final : public Transport {
 public:
  /// The kind, the address and bytes of `out`, those of `in`, the type, `to` and `from`.
  using Fields =
      std::tuple<int, std::uintptr_t, std::int64_t, std::uintptr_t, std::int64_t, std::string_view, int, int>;
  using Start = std::function<std::function<void()>(std::vector<Fields>)>;
  using Compare = std::function<std::vector<std::string>(std::string)>;

  HostTransport(Start start, Compare compare) : start_(std::move(start)), compare_(std::move(compare)) {}

  std::function<void()> start(std::span<const Transfer> transfers, CUstream_st* /*stream*/) override {
    const auto address = [](const Tensor& x) { return reinterpret_cast<std::uintptr_t>(x.data()); };
    const auto bytes = [](const Tensor& x) { return x.element_count() * size_of(x.dtype()); };
    std::vector<Fields> all;
    for (const auto& [kind, out, in, to, from] : transfers)
      all.emplace_back(static_cast<int>(kind), address(out), bytes(out), address(in), bytes(in), name_of(in.dtype()),
                       to, from);
    return start_(all);
  }
  std::vector<std::string> compare(const std::string& text) override { return compare_(text); }

 private:
  Start start_;
  Compare compare_;
};

Factor<Tensor> read_factor(Call& call, const char* name) {
  Factor<Tensor> x(call.tensor(name));
  for (std::optional<Tensor>* part : {&x.scales, &x.zeros, &x.tensor_scale}) *part = call.optional_tensor(name);
  x.format = format_from(call.operation(), call.value<FormatFields>(name));
  return x;
}

std::optional<Activation> read_activation(Call& call) {
  const int variant = call.value<int>("activation");
  return variant == 0 ? std::nullopt : std::optional(static_cast<Activation>(variant - 1));
}

LayerGradients read_gradients(Call& call) {
  return {call.optional_tensor("grad_x"), call.optional_tensor("grad_weight"), call.optional_tensor("grad_bias"),
          call.optional_tensor("grad_residual")};
}

RingOptions read_ring_options(Call& call) {
  return {call.flag("causal"), call.optional<double>("scale"), call.optional<double>("softcap"),
          call.flag("deterministic")};
}

BatchNormOptions read_batch_norm_options(Call& call) {
  return {call.optional_tensor("weight"),
          call.optional_tensor("bias"),
          call.optional_tensor("running_mean"),
          call.optional_tensor("running_var"),
          true,
          call.value<double>("eps"),
          call.value<double>("momentum"),
          call.optional_tensor("residual"),
          read_activation(call),
          call.tensor("mean"),
          call.tensor("rstd")};
}

using Work = std::function<void(const Communicator&, Stream)>;

Work read_collective(Call& call) {
  const Tensor x = call.tensor("x");
  const auto kind = static_cast<Transfer::Kind>(1 + call.choice("op", {"all_gather", "reduce_scatter", "sum", "max"}));
  return [=, out = call.first(), beside = call.optional<std::function<void()>>("beside")](const Communicator& ranks,
                                                                                          Stream stream) {
    collective(ranks, kind, out, x, beside.value_or(nullptr), stream);
  };
}

Work read_all_gather_linear(Call& call) {
  const Factor<Tensor> x = read_factor(call, "x"), weight = read_factor(call, "weight");
  const LinearOptions options{.bias = call.optional_tensor("bias"), .residual = call.optional_tensor("residual")};
  return [=, out = call.first()](const Communicator& ranks, Stream stream) {
    all_gather_linear(ranks, out, x, weight, options, stream);
  };
}

template <auto kFunction>
Work read_reduced_linear(Call& call) {
  const Factor<Tensor> x = read_factor(call, "x"), weight = read_factor(call, "weight");
  const ReducedLinearOptions options{
      call.optional_tensor("bias"), call.optional_tensor("residual"), {}, call.flag("fp8_payload")};
  return [=, out = call.first()](const Communicator& ranks, Stream stream) {
    kFunction(ranks, out, x, weight, options, stream);
  };
}

template <auto kFunction>
Work read_linear_backward(Call& call) {
  const Tensor x = call.tensor("x"), weight = call.tensor("weight");
  return [=, grad = call.first(), gradients = read_gradients(call)](const Communicator& ranks, Stream stream) {
    kFunction(ranks, gradients, grad, x, weight, stream);
  };
}

Work read_merge(Call& call) {
  const AttentionState merged{call.first(), call.tensor("lse")}, own{call.tensor("out"), call.tensor("lse")};
  return [=](const Communicator& ranks, Stream stream) { merge_attention(ranks, merged, own, stream); };
}

template <bool kIsBackward>
Work read_ring(Call& call) {
  const AttentionState result{call.first(), call.tensor("lse")};
  const Tensor q = call.tensor("q"), k = call.tensor("k"), v = call.tensor("v");
  const RingOptions options = read_ring_options(call);
  if (!kIsBackward)
    return [=](const Communicator& ranks, Stream stream) { ring_attention(ranks, result, q, k, v, options, stream); };
  return [=, grads = call.tensors("the gradients")](const Communicator& ranks, Stream stream) {
    ring_attention_backward(ranks, grads.at(0), grads.at(1), grads.at(2), grads.at(3), result, q, k, v, options,
                            stream);
  };
}

template <bool kIsBackward>
Work read_batch_norm(Call& call) {
  const Tensor first = call.first(), x = call.tensor("x");
  const BatchNormOptions options = read_batch_norm_options(call);
  if (!kIsBackward)
    return [=](const Communicator& ranks, Stream stream) { batch_norm(ranks, first, x, options, stream); };
  return [=, gradients = read_gradients(call)](const Communicator& ranks, Stream stream) {
    batch_norm_backward(ranks, gradients, first, x, options, stream);
  };
}

using Options = std::tuple<double, int, int, bool>;

CommunicatorOptions options_from(const Options& fields) {
  return std::apply([](auto... values) { return CommunicatorOptions{values...}; }, fields);
}

}  // namespace

void bind_distributed(nb::module_& module) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  auto type = nb::class_<Communicator>(module, "Communicator");
  type.def_static("new_id",
                  [] {
                    const std::string id = Communicator::new_id();
                    return nb::bytes(id.data(), id.size());
                  })
      .def_static("on_gpu",
                  [](const nb::bytes& id, int rank, int size, int index, const Options& options) {
                    const std::string bytes(id.c_str(), id.size());
                    const nb::gil_scoped_release released;
                    return Communicator(bytes, rank, size, gpu(index), options_from(options));
                  })
      .def_static(
          "on_cpu",
          [](HostTransport::Start start, HostTransport::Compare compare, int rank, int size, const Options& options) {
            return Communicator(std::make_shared<HostTransport>(std::move(start), std::move(compare)), rank, size, cpu,
                                options_from(options));
          })
      .def("synchronize", &Communicator::synchronize, unlocked);
  for (const auto& [name, read] : std::initializer_list<std::pair<const char*, Work (*)(Call&)>>{
           {"collective", read_collective},
           {"all_gather_linear", read_all_gather_linear},
           {"linear_reduce_scatter", read_reduced_linear<linear_reduce_scatter>},
           {"linear_all_reduce", read_reduced_linear<linear_all_reduce>},
           {"all_gather_linear_backward", read_linear_backward<all_gather_linear_backward>},
           {"linear_reduce_scatter_backward", read_linear_backward<linear_reduce_scatter_backward>},
           {"merge_attention", read_merge},
           {"ring_attention", read_ring<false>},
           {"ring_attention_backward", read_ring<true>},
           {"batch_norm", read_batch_norm<false>},
           {"batch_norm_backward", read_batch_norm<true>}}) {
    type.def(name, [name = name, read = read](const Communicator& ranks, const nb::tuple& arguments) {
      Call call(name, arguments, true, "the result");
      const Work work = read(call);
      call.run([&] { work(ranks, call.stream()); });
    });
  }
}

}  // namespace warploom::python
