#include "saving/calls.hpp"

#include <cmath>

#include "named/request_fields.hpp"

namespace warploom {
namespace {

using X = const Expr&;
using Texts = Option::Texts;

class Call : public OptionReader {
 public:
  Call(std::string_view name, const Operands& operands, std::span<const Option> options)
      : OptionReader(name, options), name_(name), operands_(operands) {}

  std::optional<Expr> optional(std::size_t place) {
    taken_ = std::max(taken_, place + 1);
    return place < operands_.size() ? operands_[place] : std::nullopt;
  }

  Expr operator[](std::size_t place) {
    const std::optional<Expr> operand = optional(place);
    if (!operand) reject("{}: operand {} is missing", name_, place);
    return *operand;
  }

  std::vector<Expr> all() {
    std::vector<Expr> each;
    for (std::size_t place = 0; place < operands_.size(); ++place) each.push_back((*this)[place]);
    return each;
  }

  /// Its data is the operand, or else an option beside its other parts.
  Factor<Expr> factor(const std::string& name, std::size_t place) {
    return read(name, Factor<Expr>(has(name + ".data") ? Expr(0) : (*this)[place]));
  }

  Routing<Expr> routing() { return read("", Routing<Expr>{required<Expr>("ends")}); }

  /// The operands are its inputs and then its outputs.
  Graph graph() {
    const std::vector<Expr> values = all();
    const auto names = required<Texts>("outputs");
    if (names.size() > values.size()) reject("{}: there are more outputs than operands", name_);
    Graph made({values.data(), values.size() - names.size()});
    for (std::size_t i = 0; i < names.size(); ++i) made.output(names[i], values[made.inputs().size() + i]);
    return made;
  }

  void finish() const {
    OptionReader::finish();
    if (operands_.size() > taken_) reject("{}: there are {} operands; expected {}", name_, operands_.size(), taken_);
  }

 private:
  std::string_view name_;
  const Operands& operands_;
  std::size_t taken_ = 0;
};

Operands ports_of(const Graph& graph, bool with_inputs) {
  Operands values;
  for (const Graph::Named& output : graph.outputs()) values.emplace_back(output.value);
  for (std::size_t i = 0; with_inputs && i < graph.inputs().size(); ++i) values.emplace_back(graph.inputs()[i].value);
  return values;
}

Operands as_results(const std::vector<Expr>& values) { return {values.begin(), values.end()}; }

/// What Python's norms, products and quantisation are made with.
Operands recipe(Call& call) {
  const auto operation = call.required<std::string>("operation");
  const auto names = call.required<Texts>("inputs"), results = call.required<Texts>("results"),
             types = call.required<Texts>("result_types");
  named::Values inputs;
  for (std::size_t i = 0; i < names.size(); ++i) inputs.emplace(names[i], call[i]);
  if (types.size() != results.size()) reject("recipe: it has {} types for {} results", types.size(), results.size());
  std::vector<named::Wanted> wanted;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Options type = types[i].empty() ? Options{} : Options{{"type", types[i]}};
    wanted.push_back({results[i], OptionReader("recipe", type).read<std::optional<DType>>("type")});
  }
  return as_results(named::formulas(call.read("", named::Request{operation}), inputs, wanted));
}

// clang-format off
const std::map<std::string_view, Expr (*)(X)> kUnary{
    {"negate", operator-}, {"logical_not", operator!}, {"stop_gradient", stop_gradient}, {"abs", abs},
    {"floor", floor}, {"ceil", ceil}, {"round", round}, {"sqrt", sqrt}, {"rsqrt", rsqrt}, {"reciprocal", reciprocal},
    {"exp", exp}, {"expm1", expm1}, {"log", log}, {"log1p", log1p}, {"sin", sin}, {"cos", cos}, {"tan", tan},
    {"tanh", tanh}, {"erf", erf}, {"erfc", erfc}, {"sigmoid", sigmoid}, {"gelu", gelu}, {"gelu_tanh", gelu_tanh},
    {"pack_bits", pack_bits}, {"hadamard_rotate", hadamard_rotate}, {"prune", prune},};

const std::map<std::string_view, Expr (*)(X, X)> kBinary{
    {"add", operator+}, {"subtract", operator-}, {"multiply", operator*}, {"divide", operator/}, {"fmod", operator%},
    {"floor_divide", floor_divide}, {"equal", operator==}, {"not_equal", operator!=}, {"less", operator<},
    {"less_equal", operator<=}, {"greater", operator>}, {"greater_equal", operator>=}, {"logical_and", operator&&},
    {"logical_or", operator||}, {"and", operator&}, {"or", operator|}, {"xor", operator^}, {"shift_left", operator<<},
    {"shift_right", operator>>}, {"pow", pow}, {"minimum", minimum}, {"maximum", maximum}, {"add_square", add_square},
    {"broadcast", broadcast}, {"unpack_bits", unpack_bits},};

const std::map<std::string_view, Expr (*)(Call&)> kOthers{
    {"where", [](Call& c) { return where(c[0], c[1], c[2]); }},
    {"fma", [](Call& c) { return fma(c[0], c[1], c[2]); }},
    {"clamp", [](Call& c) { return clamp(c[0], c[1], c[2]); }},
    {"cast", [](Call& c) { return cast(c[0], c.required<DType>("dtype")); }},
    {"relu", [](Call& c) { return relu(c[0], c.optional(1).value_or(0), c.optional(2), c.optional(3)); }},
    {"elu", [](Call& c) { return elu(c[0], c.optional(1).value_or(1)); }},
    {"softplus", [](Call& c) { return softplus(c[0], c.optional(1).value_or(1)); }},
    {"silu", [](Call& c) { return silu(c[0], c.optional(1).value_or(1)); }},
    {"gradient", [](Call& c) { return gradient(c[0], c[1], c.optional(2).value_or(1.0)); }},
    {"index", [](Call& c) { return index(c[0], c.required<int>("axis")); }},
    {"size", [](Call& c) { return size(c[0], c.required<int>("axis")); }},
    {"permute", [](Call& c) { return permute(c[0], c.required<std::vector<int>>("order")); }},
    {"transpose", [](Call& c) { return transpose(c[0], c.read("first", -2), c.read("second", -1)); }},
    {"reshape", [](Call& c) { return reshape(c[0], c.required<Dims>("shape")); }},
    {"slice", [](Call& c) { return slice(c[0], c.required<int>("axis"), c.read<Range>("")); }},
    {"concatenate", [](Call& c) { return concatenate(c.all(), c.required<int>("axis")); }},
    {"reduce", [](Call& c) {
       return reduce(c[0], c.required<Reduction>("mode"), c.read<std::vector<int>>("axes"), c.read("keep_axes", false));
     }},
    {"activate", [](Call& c) { return activate(c[0], c.required<Activation>("kind"), c.read("gated", false)); }},
    {"layer_norm", [](Call& c) {
       return layer_norm(c[0], c.optional(1), c.optional(2), c.optional(3).value_or(1e-5));
     }},
    {"rms_norm", [](Call& c) { return rms_norm(c[0], c.optional(1), c.optional(2).value_or(1e-6)); }},
    {"softmax", [](Call& c) { return softmax(c[0], c.read<BasicSoftmaxOptions<Expr>>("")); }},
    {"attention", [](Call& c) { return attention(c[0], c[1], c[2], c.read<BasicAttentionOptions<Expr>>("")); }},
    {"conv", [](Call& c) { return conv(c[0], c[1], c.read<BasicConvOptions<Expr>>("")); }},
    {"causal_conv1d", [](Call& c) { return causal_conv1d(c[0], c[1], c.read<BasicCausalConvOptions<Expr>>("")); }},
    {"pool", [](Call& c) {
       return pool(c[0], c.required<Pooling>("mode"), c.required<Dims>("window"), c.read<Sliding>(""));
     }},
    {"max_pool_indices", [](Call& c) { return max_pool_indices(c[0], c.required<Dims>("window"), c.read<Sliding>("")); }},
    {"resample", [](Call& c) {
       return resample(c[0], c.required<Resampling>("mode"), c.read<Dims>("up"), c.read<Dims>("down"),
                       c.read("channels_last", false));
     }},
    {"batch_norm", [](Call& c) {
       return batch_norm(c[0], c.read<BasicBatchNormOptions<Expr>>(""), c.read("channels_last", false));
     }},
    {"values_of", [](Call& c) { return values_of(c.factor("x", 0)); }},
    {"linear", [](Call& c) { return linear(c.factor("x", 0), c.factor("weight", 1), c.read<ProductOptions>("")); }},
    {"matmul", [](Call& c) { return matmul(c[0], c[1], c.read<ProductOptions>("")); }},
    {"complex_matmul", [](Call& c) { return complex_matmul(c[0], c[1], c.read<ProductOptions>("")); }},
    {"grouped_linear", [](Call& c) {
       return grouped_linear(c.factor("x", 0), c.factor("weights", 1), c.routing(), c.read<ProductOptions>(""));
     }},
    {"grouped_weight_gradient", [](Call& c) {
       return grouped_weight_gradient(c[0], c[1], c.routing(), c.read<ProductOptions>(""));
     }}};

const std::map<std::string_view, Operands (*)(Call&)> kWithSeveralResults{
    {"split", [](Call& c) { return as_results(split(c[0], c.required<int>("parts"), c.read("axis", -1))); }},
    {"quantize", [](Call& c) {
       return named::results_of(quantize(c[0], c.read<Quantization>(""), c.optional(1), c.optional(2)));
     }},
    {"for_training", [](Call& c) { return ports_of(c.graph().for_training(c.required<Texts>("wrt")), false); }},
    {"backward", [](Call& c) {
       const auto wrt = c.required<Texts>("wrt"), seeded = c.required<Texts>("seeded");
       return ports_of(c.graph().backward(wrt, seeded, c.required<std::string>("prefix")), true);
     }},
    {"recipe", recipe}};
// clang-format on

Operands results_of(std::string_view name, Call& call) {
  if (kUnary.contains(name)) return {kUnary.at(name)(call[0])};
  if (kBinary.contains(name)) return {kBinary.at(name)(call[0], call[1])};
  if (kOthers.contains(name)) return {kOthers.at(name)(call)};
  if (!kWithSeveralResults.contains(name)) reject("there is no function '{:.60}' over expressions", name);
  return kWithSeveralResults.at(name)(call);
}

}  // namespace

Expr constant_of(double value, Expr::Type type) {
  if (type == Expr::Type::real) return value;
  if (value != std::clamp<double>(std::trunc(value), INT32_MIN, INT32_MAX))
    reject("a constant is {}; expected an integer of 32 bits", value);
  return type == Expr::Type::integer ? Expr(static_cast<int>(value)) : Expr(value != 0);
}

Operands call_by_name(std::string_view name, const Operands& operands, std::span<const Option> options) {
  Call call(name, operands, options);
  Operands results = results_of(name, call);
  call.finish();
  return results;
}

}  // namespace warploom
