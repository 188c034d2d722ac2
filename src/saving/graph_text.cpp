#include "saving/graph_text.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "expr/node.hpp"
#include "expr/option_fields.hpp"
#include "saving/calls.hpp"

namespace warploom {
namespace {

using Json = nlohmann::json;

constexpr std::size_t kMostBytes = 16 << 20, kMostCalls = 50'000;

std::string text_of(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

/// A value is written as [call, result], and a real that JSON lacks as {"real": "inf"}.
class Writer {
 public:
  explicit Writer(bool merges = false) : merges_(merges) {}

  Json value(const Expr& x) {
    const void* identity = Origin::of(x) != nullptr ? static_cast<const void*>(Origin::of(x)) : &x.node();
    if (!numbers_.contains(identity)) {
      Json call = Origin::of(x) != nullptr ? call_of(*Origin::of(x)) : leaf_of(x);
      const std::size_t number =
          merges_ ? first_like_.try_emplace(text_of(call), calls.size()).first->second : calls.size();
      if (number == calls.size()) calls.push_back(std::move(call));
      numbers_.emplace(identity, number);
    }
    return {numbers_.at(identity), Origin::place_of(x)};
  }

  Json options(const Options& all) {
    Json fields = Json::object();
    for (const Option& option : all)
      fields[option.name] = std::visit([&](const auto& x) { return field(x); }, option.value);
    return fields;
  }

  Json calls = Json::array();
  bool has_gradient = false;

 private:
  template <class T>
  Json field(const T& x) {
    if constexpr (std::same_as<T, Expr>) {
      return {{"value", value(x)}};
    } else if constexpr (std::same_as<T, double>) {
      return std::isfinite(x) ? Json(x) : Json{{"real", std::isnan(x) ? "nan" : x > 0 ? "inf" : "-inf"}};
    } else if constexpr (std::same_as<T, Option::Texts>) {
      return {{"texts", x}};
    } else if constexpr (std::is_constructible_v<Json, T>) {
      return x;
    } else {
      reject("Graph: an option that holds memory cannot be saved");
    }
  }

  Json call_of(const Origin& origin) {
    if (origin.name.empty()) reject("Graph: a chain of over {} calls cannot be saved", kMaxDepth);
    has_gradient |= origin.name == "gradient";
    Json operands = Json::array();
    for (const std::optional<Expr>& operand : origin.operands) operands.push_back(operand ? value(*operand) : Json());
    return {{"call", origin.name}, {"operands", std::move(operands)}, {"options", options(origin.options)}};
  }

  Json leaf_of(const Expr& x) {
    const Expr::Node& node = x.node();
    if (node.kind == NodeKind::lookup)
      reject("Graph: a rule that looks up a tensor cannot be saved; give that tensor as a bias or a mask");
    const bool is_constant = node.kind == NodeKind::constant;
    if (is_constant ? node.dtype.has_value() : node.kind != NodeKind::variable)
      reject("Graph: {:.200} was not made by a public function, and cannot be saved", x.to_string());
    Options fields;
    if (!is_constant) write_options(fields, "name", node.name);
    if (is_constant) write_options(fields, "value", node.value);
    if (node.dtype) {
      write_options(fields, "dtype", node.dtype);
      write_options(fields, "shape", x.shape());
    } else {
      write_options(fields, "type", x.type());
    }
    const char* name = is_constant ? "constant" : node.dtype ? "input" : "variable";
    return {{"call", name}, {"operands", Json::array()}, {"options", options(fields)}};
  }

  bool merges_;
  std::map<const void*, std::size_t> numbers_;
  std::map<std::string, std::size_t> first_like_;
};

class Reader {
 public:
  Expr value(const Json& place) const {
    const std::optional<Expr>& x = results_.at(place.at(0)).at(place.at(1));
    if (!x) reject("it uses a result that does not exist");
    return *x;
  }

  Options options(const Json& fields) const {
    Options all;
    for (const auto& [name, field] : fields.get_ref<const Json::object_t&>()) all.push_back({name, held(field)});
    return all;
  }

  void add(const Json& call) {
    Operands operands;
    for (const Json& operand : call.at("operands").get_ref<const Json::array_t&>())
      operands.push_back(operand.is_null() ? std::nullopt : std::optional(value(operand)));
    const std::string name = call.at("call");
    const Options given = options(call.at("options"));
    const bool is_leaf = name == "constant" || name == "input" || name == "variable";
    results_.push_back(is_leaf ? Operands{leaf(name, given)} : call_by_name(name, operands, given));
  }

 private:
  decltype(Option::value) held(const Json& field) const {
    if (field.is_boolean()) return field.get<bool>();
    if (field.is_number_integer()) return field.get<std::int64_t>();
    if (field.is_number()) return field.get<double>();
    if (field.is_string()) return field.get<std::string>();
    if (field.is_array()) return field.get<Option::Integers>();
    if (field.contains("texts")) return field["texts"].get<Option::Texts>();
    if (field.contains("real")) return std::stod(field["real"].get<std::string>());
    return value(field.at("value"));
  }

  static Expr leaf(const std::string& kind, const Options& given) {
    OptionReader fields(kind, given);
    if (kind == "input")
      return Graph().input(fields.required<std::string>("name"), fields.required<DType>("dtype"),
                           fields.required<Dims>("shape"));
    const auto type = fields.required<Expr::Type>("type");
    if (kind == "variable") return Expr::variable(fields.required<std::string>("name"), type);
    return constant_of(fields.required<double>("value"), type);
  }

  std::vector<Operands> results_;
};

/// Turns whatever is wrong with the text into one kind of error.
template <class Read>
auto reading(std::string_view text, const Read& read) try {
  if (text.size() > kMostBytes) reject("it has {} bytes; the limit is {}", text.size(), kMostBytes);
  return read(Json::parse(text));
} catch (const std::bad_alloc&) {
  throw;
} catch (const std::exception& error) {
  reject("the saved graph or plan is damaged, or from a newer release: {:.300}", error.what());
}

}  // namespace

std::string graph_text(const Graph& graph, bool merges) {
  Writer writer(merges);
  Json inputs = Json::array(), outputs = Json::array();
  for (const auto& [name, value] : graph.inputs()) inputs.push_back({{"name", name}, {"value", writer.value(value)}});
  for (const auto& [name, value] : graph.outputs()) outputs.push_back({{"name", name}, {"value", writer.value(value)}});
  // A gradient tells one part of a formula from an equal one.
  if (merges && writer.has_gradient) return graph_text(graph);
  std::string text = text_of({{"calls", writer.calls}, {"inputs", inputs}, {"outputs", outputs}});
  if (writer.calls.size() > kMostCalls || text.size() > kMostBytes) {
    reject("Graph: it has {} calls in {} bytes; the limits for saving are {} and {}", writer.calls.size(), text.size(),
           kMostCalls, kMostBytes);
  }
  return text;
}

Graph graph_from_text(std::string_view text) {
  return reading(text, [](const Json& whole) {
    const auto list = [&](const char* name) -> const Json::array_t& {
      if (whole.at(name).size() > kMostCalls) reject("it has over {} {}", kMostCalls, name);
      return whole[name].get_ref<const Json::array_t&>();
    };
    Reader reader;
    for (const Json& call : list("calls")) reader.add(call);
    std::vector<Expr> inputs;
    for (const Json& input : list("inputs")) {
      if (inputs.emplace_back(reader.value(input.at("value"))).node().name != input.at("name"))
        reject("an input has another name");
    }
    Graph graph(inputs);
    for (const Json& output : list("outputs")) graph.output(output.at("name"), reader.value(output.at("value")));
    return graph;
  });
}

std::string options_text(const Options& options) { return text_of(Writer().options(options)); }

Options options_from_text(std::string_view text) {
  return reading(text, [](const Json& fields) { return Reader().options(fields); });
}

}  // namespace warploom
