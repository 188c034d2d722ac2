// Generates greedily from a Llama, Mistral or Qwen2 checkpoint, with two graphs a layer and a paged cache between them.
//
//     llama FOLDER COUNT TOKEN...    prints the ids of COUNT tokens that follow the given ones
#include <algorithm>
#include <cstdio>
#include <numeric>

#include "checkpoint.hpp"

namespace wl = warploom;
using nlohmann::json;

namespace {

constexpr int kPageSize = 64;

/// transformers 5 keeps all of this in `rope_parameters`; earlier releases kept the base beside `rope_scaling`.
wl::Rope rope_of(const json& config) {
  json given = config.value("rope_parameters", config.value("rope_scaling", json()));
  if (given.is_null()) given = json::object();
  wl::Rope rope{.base = given.value("rope_theta", config.value("rope_theta", 10000.0))};
  const std::string kind = given.value("rope_type", given.value("type", "default"));
  if (kind == "default") return rope;
  if (kind != "llama3") throw std::runtime_error("this example has no RoPE scaling named " + kind);
  rope.scaling = wl::RopeScaling::llama3;
  rope.factor = given.at("factor");
  rope.original_length = given.at("original_max_position_embeddings");
  rope.low_freq_factor = given.at("low_freq_factor");
  rope.high_freq_factor = given.at("high_freq_factor");
  return rope;
}

class Llama {
 public:
  Llama(const json& config, const Checkpoint& checkpoint, int most_tokens)
      : heads_(config.at("num_attention_heads")),
        kv_heads_(config.value("num_key_value_heads", heads_)),
        rope_(rope_of(config)) {
    const std::string family = config.at("model_type");
    if ((family != "llama" && family != "mistral" && family != "qwen2") ||
        config.value("hidden_act", "silu") != "silu" || config.value("use_sliding_window", false) ||
        checkpoint.has("model.layers.0.self_attn.o_proj.bias") || checkpoint.has("model.layers.0.mlp.down_proj.bias"))
      throw std::runtime_error("this example does not know this variant of " + family);
    if (family == "mistral" && config.value("sliding_window", json()).is_number())
      window_.left = config.at("sliding_window").get<int>() - 1;

    embedding_ = checkpoint.load({"model.embed_tokens.weight"}, device_);
    head_ = checkpoint.has("lm_head.weight") ? checkpoint.load({"lm_head.weight"}, device_) : embedding_;
    last_norm_ = checkpoint.load({"model.norm.weight"}, device_);
    std::vector<double> pages(most_tokens / kPageSize + 1);
    std::iota(pages.begin(), pages.end(), 0);
    page_table_ = {wl::i32, {1, std::ssize(pages)}, pages, device_};
    for (int i = 0; i < config.at("num_hidden_layers"); ++i)
      add_layer(checkpoint, "model.layers." + std::to_string(i) + ".");
    compile(config.at("rms_norm_eps"));
  }

  /// Adds `tokens` to the sequence, and gives the likeliest next one.
  int next(const std::vector<int>& tokens) {
    const std::int64_t rows = std::ssize(tokens), all_heads = heads_ + 2 * kv_heads_;
    const wl::DType type = embedding_.dtype();
    const wl::Array x(type, {rows, embedding_.size(1)}, device_),
        qkv(type, {1, rows, all_heads, spec_.head_dim}, device_),
        attended(type, {1, rows, heads_, spec_.head_dim}, device_), logits(wl::f32, {1, head_.size(0)}, device_);
    length_ += static_cast<double>(rows);
    const wl::Array length(wl::i32, {1}, {&length_, 1}, device_);
    const auto matrix = [&](const wl::Tensor& y) {
      return wl::Tensor(y.data(), type, {rows, y.element_count() / rows}, device_);
    };

    // To a plain tensor, `quantize` is a copy.
    for (int i = 0; i < rows; ++i)
      wl::quantize(x.select(0, i), embedding_.slice(0, tokens[i], tokens[i] + 1).select(0, 0));
    for (const Layer& layer : layers_) {
      before_->run({{"x", x},
                    {"norm", layer.first_norm},
                    {"weight", layer.qkv},
                    {"bias", layer.qkv_bias},
                    {"out", matrix(qkv)}});
      wl::paged_attention(attended, qkv.slice(2, 0, heads_), {layer.pages, spec_}, page_table_, length,
                          {.k = qkv.slice(2, heads_, heads_ + kv_heads_),
                           .v = qkv.slice(2, heads_ + kv_heads_, all_heads),
                           .rope = rope_,
                           .window = window_});
      after_->run({{"x", x},
                   {"attended", matrix(attended)},
                   {"o", layer.o},
                   {"norm", layer.second_norm},
                   {"gate_up", layer.gate_up},
                   {"down", layer.down},
                   {"out", x}});
    }
    last_->run({{"x", x.slice(0, rows - 1, rows)}, {"norm", last_norm_}, {"weight", head_}, {"out", logits}});
    const std::vector<double> scores = logits.values();
    return static_cast<int>(std::ranges::max_element(scores) - scores.begin());
  }

 private:
  struct Layer {
    wl::Array first_norm, qkv, o, second_norm, gate_up, down, qkv_bias{}, pages{};
  };

  void add_layer(const Checkpoint& checkpoint, const std::string& prefix) {
    const auto load = [&](std::vector<std::string> names, const char* kind = ".weight") {
      for (std::string& name : names) name.insert(0, prefix).append(kind);
      return checkpoint.load(names, device_);
    };
    const std::vector<std::string> qkv{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
    Layer layer{load({"input_layernorm"}),
                load(qkv),
                load({"self_attn.o_proj"}),
                load({"post_attention_layernorm"}),
                load({"mlp.gate_proj", "mlp.up_proj"}),
                load({"mlp.down_proj"})};
    const std::vector<double> zeros(layer.qkv.size(0));
    layer.qkv_bias = checkpoint.has(prefix + qkv[0] + ".bias")
                         ? load(qkv, ".bias")
                         : wl::Array(layer.qkv.dtype(), {layer.qkv.size(0)}, zeros, device_);
    spec_ = {kPageSize, kv_heads_, static_cast<int>(layer.o.size(1) / heads_), layer.o.dtype()};
    layer.pages = {wl::u8, {page_table_.size(1), spec_.page_bytes()}, device_};
    layers_.push_back(layer);
  }

  /// All layers share these plans, since weights are inputs like any other.
  void compile(double eps) {
    const Layer& layer = layers_.at(0);
    const wl::DType type = embedding_.dtype();
    wl::Graph graph;
    const auto rows = [&](const char* name, std::int64_t width) {
      return graph.input(name, type, {wl::dynamic, width});
    };
    const auto like = [&](const char* name, const wl::Tensor& x) { return graph.input(name, x.dtype(), x.shape()); };
    const auto normed = [&](const wl::Expr& x) { return cast(wl::rms_norm(x, like("norm", last_norm_), eps), type); };
    const auto finish = [&](const wl::Expr& out) {
      graph.output("out", out);
      return std::exchange(graph, {}).compile({.lazy = true});
    };
    const std::int64_t width = embedding_.size(1);

    before_ = finish(wl::linear(normed(rows("x", width)), like("weight", layer.qkv)) + like("bias", layer.qkv_bias));
    const wl::Expr x = cast(rows("x", width) + wl::linear(rows("attended", layer.o.size(1)), like("o", layer.o)), type);
    const wl::Expr hidden =
        wl::activate(wl::linear(normed(x), like("gate_up", layer.gate_up)), wl::Activation::silu, true);
    after_ = finish(x + wl::linear(cast(hidden, type), like("down", layer.down)));
    last_ = finish(wl::linear(normed(rows("x", width)), like("weight", head_), {.dtype = wl::f32}));
  }

  wl::Device device_ = wl::gpu_count() > 0 ? wl::gpu() : wl::cpu;
  int heads_, kv_heads_;
  wl::Rope rope_;
  wl::Window window_;
  wl::CacheSpec spec_{};
  wl::Array embedding_, head_, last_norm_, page_table_;
  std::vector<Layer> layers_;
  std::optional<wl::GraphPlan> before_, after_, last_;
  double length_ = 0;
};

}  // namespace

int main(int count, char** arguments) try {
  if (count < 4) throw std::runtime_error("usage: llama FOLDER COUNT TOKEN...");
  const std::filesystem::path folder = arguments[1];
  std::ifstream config(folder / "config.json");
  if (!config) throw std::runtime_error(folder.string() + " has no config.json");
  const auto number = [](const char* text) {
    const json value = json::parse(text, nullptr, false);
    if (!value.is_number_unsigned() || value > 1 << 24)
      throw std::runtime_error(std::string(text) + " is not a count or a token id");
    return value.get<int>();
  };
  const int wanted = number(arguments[2]);
  std::vector<int> tokens(count - 3);
  std::transform(arguments + 3, arguments + count, tokens.begin(), number);

  Llama model(json::parse(config), Checkpoint(folder), count + wanted);
  for (int i = 0; i < wanted; ++i) {
    tokens = {model.next(tokens)};
    std::printf("%d%c", tokens[0], i + 1 == wanted ? '\n' : ' ');
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
