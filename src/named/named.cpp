#include <algorithm>
#include <unordered_map>

#include "core/fail.hpp"
#include "expr/origin.hpp"
#include "named/recipes.hpp"
#include "named/request_fields.hpp"
#include "runtime/once_map.hpp"
#include "warploom/weights.hpp"

namespace warploom::named {
namespace {

Expr column_sums(const Expr& x) { return sum_to(x, {shape_of(x)[checked_axis("the column sums", x, -1)]}); }

Values quantize_recipe(const Given& given) { return {{"out", given.floating("x")}}; }

Values rotation_recipe(const Given& given) { return {{"out", hadamard_rotate(given.floating("x"))}}; }

Values transpose_recipe(const Given& given) {
  const Expr x = given["x"];
  const std::optional<Expr> scale = given.optional("descale");
  return {{"out", transpose(x)}, {"column_sums", column_sums(scale ? x * single(*scale) : x)}};
}

Values run_recipe(const Given& given) {
  static const std::map<std::string_view, Values (*)(const Given&)> recipes{
      {"layer_norm", norm_recipe},
      {"rms_norm", norm_recipe},
      {"norm_backward", norm_backward_recipe},
      {"softmax", softmax_recipe},
      {"softmax_backward", softmax_backward_recipe},
      {"activate", activation_recipe},
      {"activate_backward", activation_backward_recipe},
      {"quantize", quantize_recipe},
      {"dequantize", dequantize_recipe},
      {"hadamard_rotate", rotation_recipe},
      {"linear", linear_recipe},
      {"grouped_linear", linear_recipe},
      {"matmul", matmul_recipe},
      {"complex_matmul", matmul_recipe},
      {"grouped_weight_gradient", weight_gradient_recipe},
      {"quantize_weight", quantize_weight_recipe},
      {"import_weight", import_weight_recipe},
      {"values_of", values_recipe},
      {"prune",
       [](const Given& own) {
         return Values{{"out", prune(own["matrix"])}};
       }},
      {"copy",
       [](const Given& own) {
         return Values{{"out", own["matrix"]}};
       }},
      {"conv", conv_recipe},
      {"pool", pool_recipe},
      {"resample", resample_recipe},
      {"causal_conv1d", causal_conv_recipe},
      {"batch_norm", batch_norm_recipe},
      {"batch_norm_finalize", batch_norm_finalize_recipe},
      {"batch_moments", batch_moments_recipe},
      {"combined_moments", combined_moments_recipe},
      {"add",
       [](const Given& own) {
         return Values{{"out", own["total"] + own["part"]}};
       }},
      {"sum_of_parts", sum_of_parts_recipe},
      {"transpose", transpose_recipe},
      {"update_scaling", update_scaling_recipe}};
  const auto found = recipes.find(given.request.operation);
  if (found == recipes.end()) reject("there is no such operation");
  return found->second(given);
}

void quantize_result(Values& results, const Given& given) {
  const Quantized<Expr> parts =
      quantize(results.at("out"), *given.request.quantization, given.optional("given_scale"), given.optional("seed"));
  results.erase("out");
  results.insert({{"data", parts.data}, {"scales", parts.scales}, {"amax", *parts.amax}});
  if (parts.tensor_scale) results.emplace("tensor_scale", *parts.tensor_scale);
  if (parts.transposed_data)
    results.insert({{"transposed_data", *parts.transposed_data}, {"transposed_scales", *parts.transposed_scales}});
  if (parts.transposed_tensor_scale) results.emplace("transposed_tensor_scale", *parts.transposed_tensor_scale);
}

/// The gradient of each input, from that of "out".
void add_gradients(Values& results, const Given& given) {
  const Expr out = results.at("out"), seed = with_shape(given["output_grad"], "grad", shape_of(out));
  std::vector<Expr> inputs;
  for (const auto& [name, value] : given.inputs) inputs.push_back(value);
  const auto found = gradients({&out, 1}, {&seed, 1}, inputs);
  for (auto gradient = found.begin(); const auto& [name, value] : given.inputs) {
    if (const std::optional<Expr>& own = *gradient++) results.emplace("grad_" + name, *own);
  }
}

bool broadcasts(std::string_view name) { return name == "weight" || name == "bias" || name == "mask"; }

/// Whether a size of one is compiled in, so that it broadcasts. Among factors, only batch axes do.
bool keeps_one(const Request& request, const Binding& input, int axis) {
  if (input.tensor->size(axis) != 1 || request.spatial) return false;
  if (!request.product || input.name == "bias") return broadcasts(input.name);
  const int matrix_axes = request.operation == "complex_matmul" ? 3 : 2;
  return request.operation.ends_with("matmul") && axis < input.tensor->rank() - matrix_axes;
}

template <class T>
void append(std::string& key, const T& value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void write_key(std::string& key, const Request& request, Bindings inputs, std::span<const Wanted> wanted) {
  const auto byte = [](auto value) { return static_cast<char>(value); };
  key = request.operation;
  key += {byte(request.variant), byte(request.flag), byte(request.batch_invariant),
          byte(request.quantization.has_value())};
  if (const std::optional<Quantization>& how = request.quantization) {
    key += {byte(how->format),
            byte(how->granularity),
            byte(how->power_of_two ? 1 + static_cast<int>(*how->power_of_two) : 0),
            byte(how->tiled_scales),
            byte(how->round_scales_up),
            byte(how->four_over_six)};
    append(key, how->largest_scale);
    append(key, how->min_amax);
  }
  if (const std::optional<ProductRequest>& product = request.product) {
    for (const FactorFormat& format : {product->x, product->weight})
      append(key, std::array{format.block_rows, format.block_columns,
                             4 * static_cast<int>(format.packing) + (format.tiled_scales ? 1 : 0) +
                                 (format.tensor_scale_per_row ? 2 : 0)});
    const ProductOptions& options = product->options;
    key += {byte(options.dtype ? static_cast<int>(*options.dtype) : -1), byte(options.tf32),
            byte(options.fast_accumulation)};
    append(key, product->top_k);
  }
  if (const std::optional<SpatialRequest>& spatial = request.spatial) {
    const Sliding& sliding = spatial->sliding;
    for (const Dims& list : {spatial->window, sliding.stride, sliding.padding,
                             sliding.padding_after.value_or(sliding.padding), sliding.dilation}) {
      key += byte(list.size());
      for (const std::int64_t value : list) append(key, value);
    }
    key += byte(sliding.channels_last);
    append(key, spatial->groups);
  }
  for (const Binding& input : inputs) {
    key += input.name;
    int ones = 0;
    for (int axis = 0; input.tensor && axis < input.tensor->rank(); ++axis)
      ones |= keeps_one(request, input, axis) ? 1 << axis : 0;
    key += {byte(input.tensor ? static_cast<int>(input.tensor->dtype()) : -1),
            byte(input.tensor ? input.tensor->rank() : 0), byte(ones)};
  }
  for (const Wanted& output : wanted) (key += output.name) += byte(output.dtype ? static_cast<int>(*output.dtype) : -1);
}

Origin origin_of(const Request& request, const Values& inputs, std::span<const Wanted> wanted) {
  Operands operands;
  Option::Texts input_names, result_names, result_types;
  for (const auto& [name, value] : inputs) input_names.push_back(name), operands.emplace_back(value);
  for (const auto& [name, dtype] : wanted)
    result_names.emplace_back(name), result_types.emplace_back(dtype ? name_of(*dtype) : "");
  return Origin("recipe", operands)
      .with("operation", std::string(request.operation))
      .with("", request)
      .with("inputs", input_names)
      .with("results", result_names)
      .with("result_types", result_types);
}

Prepared build(const Request& request, Bindings inputs, std::span<const Wanted> wanted) {
  Graph graph;
  Values values;
  for (const Binding& input : inputs) {
    const std::string name(input.name);
    Dims shape = input.tensor.value_or(Tensor()).shape();
    for (int axis = 0; axis < shape.size(); ++axis) shape[axis] = keeps_one(request, input, axis) ? 1 : dynamic;
    values.emplace(name, input.tensor ? graph.input(name, input.tensor->dtype(), shape) : graph.scalar(name));
  }
  const std::vector<Expr> results = formulas(request, values, wanted);
  for (std::size_t i = 0; i < results.size(); ++i) graph.output(std::string(wanted[i].name), results[i]);
  return {graph,
          graph.compile(
              {.name = std::string(request.operation), .batch_invariant = request.batch_invariant, .lazy = true})};
}

}  // namespace

std::optional<Expr> Given::optional(std::string_view name) const {
  const auto found = inputs.find(name);
  return found == inputs.end() ? std::nullopt : std::optional(found->second);
}

Expr Given::operator[](std::string_view name) const {
  if (!inputs.contains(name)) reject("{} is missing", name);
  return inputs.find(name)->second;
}

Expr Given::floating(std::string_view name) const {
  Expr x = (*this)[name];
  if (x.type() != Expr::Type::real) reject("{} is {}; expected a floating type", name, name_of(x.dtype()));
  return is_floating(x.dtype()) ? x : widen(x);
}

Expr Given::floating_like(std::string_view name, const Expr& like) const {
  const Expr x = floating(name);
  if (x.rank() > like.rank() || (x.rank() < like.rank() && !broadcasts(name)))
    reject("{} has {} axes; expected {}", name, x.rank(), like.rank());
  return broadcasts(name) ? x : broadcast(x, like);
}

Expr with_shape(const Expr& x, std::string_view name, const Indices& shape) {
  const auto fits = [](const Index& own, const Index& wanted) {
    return !own.constant() || !wanted.constant() || own == wanted;
  };
  if (!std::ranges::equal(shape_of(x), shape, fits))
    reject("{} is {}; expected {}", name, to_string(shape_of(x)), to_string(shape));
  return broadcast_to(x, shape);
}

Expr only_element(const Expr& x) { return reshape_to(broadcast_to(x, Indices(x.rank(), 1)), {}); }

Expr single(const Expr& x) {
  if (x.dtype() != f32) reject("a scale is {}; expected float32", name_of(x.dtype()));
  return only_element(x);
}

std::optional<Expr> in_whole_groups(const Expr& x, int size, const char* rule) {
  Expr::Node node = x.node();
  node.name = rule;
  const Index length = node.shape.back();
  if (!equate(node, length, blocks_in(length, size) * size)) return std::nullopt;
  return make_expr(std::move(node));
}

std::vector<Expr> formulas(const Request& request, const Values& inputs, std::span<const Wanted> wanted) try {
  // A result in float32 makes the arithmetic before it precise.
  Values widened = inputs;
  const auto main = std::ranges::find(wanted, "out", &Wanted::name);
  for (auto& [name, value] : widened) {
    const bool leads =
        (name == "x" || name == "y") && !inputs.contains("residual") && !request.product && !request.spatial;
    if (leads && main != wanted.end() && main->dtype >= f32 && is_floating(value.dtype())) value = widen(value);
  }
  const Given given{request, widened};
  Values results = run_recipe(given);
  if (given.optional("output_grad")) add_gradients(results, given);
  if (std::ranges::count(wanted, "column_sums", &Wanted::name) != 0)
    results.emplace("column_sums", column_sums(results.at("out")));
  if (request.quantization && request.operation != "dequantize") {
    quantize_result(results, given);
  } else if (given.optional("given_scale") || given.optional("seed")) {
    reject("a {} is given, but the result is not quantised", given.optional("seed") ? "seed" : "scale");
  }
  std::vector<Expr> chosen;
  for (const auto& [name, dtype] : wanted) {
    const auto found = results.find(name);
    if (found == results.end()) reject("with these arguments there is no {}", name);
    const bool is_scale = name.ends_with("scales") || name.ends_with("scale") || name == "amax";
    chosen.push_back(dtype && is_floating(*dtype) && is_floating(found->second.dtype()) && !is_scale
                         ? retype(found->second, *dtype)
                         : found->second);
  }
  return origin_of(request, inputs, wanted).gives_each(chosen);
} catch (const Error& error) {
  if (std::string_view(error.what()).starts_with(fmt::format("{}: ", request.operation))) throw;
  fail(error.kind(), "{}: {}", request.operation, error.what());
}

const Prepared& prepare(const Request& request, Bindings inputs, std::span<const Wanted> wanted) {
  static auto& shared = *new OnceMap<std::string, Prepared>;
  thread_local std::unordered_map<std::string, const Prepared*> known;
  thread_local std::string key;
  write_key(key, request, inputs, wanted);
  const Prepared*& prepared = known[key];
  if (prepared == nullptr) prepared = &shared.get(key, [&] { return build(request, inputs, wanted); });
  return *prepared;
}

Call& Call::in(std::string_view name, double number) {
  bindings_.emplace_back(name, number);
  return *this;
}

Call& Call::in(std::string_view name, const std::optional<Tensor>& tensor) {
  if (tensor) bindings_.emplace_back(name, *tensor);
  return *this;
}

Call& Call::out(std::string_view name, const std::optional<Tensor>& tensor) {
  if (tensor) wanted_.push_back({name, tensor->dtype()});
  return in(name, tensor);
}

Call& Call::out(const Destination& destination) {
  if (const Quantized<Tensor>* parts = destination.quantized) {
    request_.quantization = parts->how;
    in("given_scale", parts->given_scale)
        .in("seed", parts->seed)
        .out("data", parts->data)
        .out("transposed_data", parts->transposed_data)
        .out("amax", parts->amax);
    out("scales", parts->scales)
        .out("transposed_scales", parts->transposed_scales)
        .out("tensor_scale", parts->tensor_scale)
        .out("transposed_tensor_scale", parts->transposed_tensor_scale);
    if (parts->how.format == QuantizedFormat::nvfp4 && !parts->tensor_scale)
      reject("{}: NVFP4 needs a tensor_scale to write to", request_.operation);
  } else {
    out("out", *destination.plain);
  }
  return destination.column_sums == nullptr ? *this : out("column_sums", *destination.column_sums);
}

}  // namespace warploom::named
