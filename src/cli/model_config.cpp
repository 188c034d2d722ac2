// Reads the sizes from a Hugging Face config.json.
#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "cli/model.hpp"
#include "core/fail.hpp"

namespace warploom::cli {
namespace {

using Json = nlohmann::json;
using Names = std::initializer_list<const char*>;

/// Python writes Infinity and NaN, and people leave a comma after the last item. Every character keeps its place.
std::string as_strict_json(std::string text) {
  std::size_t comma = std::string::npos;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const std::string_view rest = std::string_view(text).substr(i);
    if (rest.starts_with("//") || rest.starts_with("/*")) {
      i = std::min(rest[1] == '/' ? text.find('\n', i) : text.find("*/", i + 2), text.size() - 1) +
          (rest[1] == '*' ? 1 : 0);
      continue;
    }
    if (std::isspace(static_cast<unsigned char>(text[i])) != 0) continue;
    if ((text[i] == '}' || text[i] == ']') && comma != std::string::npos) text[comma] = ' ';
    comma = text[i] == ',' ? i : std::string::npos;
    for (const std::string_view word : {"Infinity", "NaN"}) {
      if (rest.starts_with(word)) text.replace(i, word.size(), "0" + std::string(word.size() - 1, ' '));
    }
    if (text[i] != '"') continue;
    for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
  }
  return text;
}

class Fields {
 public:
  explicit Fields(const Json& json) : json_(json) {}

  /// The first of `names` that is there; else zero. Of a list, the first item.
  std::int64_t optional(Names names) const {
    const char* name = find(names);
    if (name == nullptr) return 0;
    const Json& field = json_[name].is_array() && !json_[name].empty() ? json_[name][0] : json_[name];
    const Json value = field.is_string() ? Json::parse(field.get<std::string>(), nullptr, false) : field;
    const double number = value.is_number() ? value.get<double>() : -1;
    if (number < 0 || number > kLargestSize || number != std::floor(number))
      reject("{} is {:.60}; expected a whole number from 1 to {}", name, json_[name].dump(), kLargestSize);
    return static_cast<std::int64_t>(number);
  }

  std::int64_t required(Names names) const {
    if (find(names) == nullptr) reject("{} is missing", *names.begin());
    if (optional(names) == 0) reject("{} is 0; expected at least 1", find(names));
    return optional(names);
  }

  std::string text(Names names) const {
    const char* name = find(names);
    if (name != nullptr && !json_[name].is_string()) reject("{} is {:.60}; expected text", name, json_[name].dump());
    return name == nullptr ? "" : json_[name].get<std::string>();
  }

 private:
  const char* find(Names names) const {
    const auto* found =
        std::ranges::find_if(names, [&](const char* name) { return json_.contains(name) && !json_[name].is_null(); });
    return found == names.end() ? nullptr : *found;
  }

  const Json& json_;
};

std::string kind_of(const Fields& fields) {
  static const std::map<std::string, std::vector<std::string_view>> types{
      {"encoder",
       {"bert", "roberta", "xlm-roberta", "distilbert", "albert", "electra", "camembert", "deberta", "deberta-v2",
        "mpnet", "vit", "deit"}},
      {"decoder", {"bart", "mbart", "marian", "whisper", "pegasus", "m2m_100"}},
      {"gpt", {"gpt2", "gptj", "gpt_neo", "gpt_neox", "opt", "bloom"}},
      {"xlnet", {"xlnet"}},
      {"t5", {"t5", "mt5", "umt5"}},
      {"swin", {"swin", "swinv2"}}};
  const std::string type = fields.text({"model_type"});
  for (const auto& [kind, own] : types) {
    if (std::ranges::count(own, type) != 0) return kind;
  }
  if (fields.optional({"num_local_experts", "num_experts", "n_routed_experts"}) > 1) return "moe";
  if (type == "llama" || type == "mistral" || type == "qwen2" || fields.optional({"num_key_value_heads"}) != 0)
    return "llama";
  if (type.empty()) reject("model_type is missing");
  reject("model_type is '{:.60}', which is not known and has no num_key_value_heads; give its sizes with --model",
         type);
}

std::string dtype_of(const Json& whole, const Fields& fields) {
  const Json quantization = whole.value("quantization_config", Json());
  const std::string method = Fields(quantization).text({"quant_method"});
  if (method == "fp8") return "fp8";
  if (Fields(quantization).optional({"bits"}) == 4) return "int4";
  std::string dtype = fields.text({"dtype", "torch_dtype"});
  if (dtype.empty()) dtype = Fields(whole).text({"dtype", "torch_dtype"});
  if (dtype.starts_with("torch.")) dtype.erase(0, 6);
  if (dtype.empty() || dtype == "auto") return "bfloat16";
  if (std::ranges::count(product_types(), dtype) == 0)
    reject("dtype is '{:.60}'; expected one of {}", dtype, fmt::join(product_types(), ", "));
  return dtype;
}

std::optional<Activation> activation_of(const Fields& fields) {
  static const std::map<std::string, Activation> known{
      {"gelu", Activation::gelu}, {"gelu_new", Activation::gelu_tanh}, {"gelu_pytorch_tanh", Activation::gelu_tanh},
      {"relu", Activation::relu}, {"silu", Activation::silu},          {"swish", Activation::silu}};
  const auto found =
      known.find(fields.text({"hidden_act", "hidden_activation", "activation_function", "dense_act_fn"}));
  return found == known.end() ? std::nullopt : std::optional(found->second);
}

Model model_from(const Json& whole) {
  if (!whole.is_object()) reject("it holds no object");
  const Fields fields(whole.contains("text_config") && whole["text_config"].is_object() ? whole["text_config"] : whole);
  Model model{.kind = kind_of(fields),
              .dtype = dtype_of(whole, fields),
              .weights_transposed = fields.text({"model_type"}) == "gpt2",
              .activation = activation_of(fields)};
  Stack& stack = model.layers;
  stack.heads = fields.required({"num_attention_heads", "n_head", "num_heads", "n_heads", "decoder_attention_heads"});
  stack.hidden = fields.required({"hidden_size", "n_embd", "d_model", "dim", "n_embed", "embed_dim"});
  stack.kv_heads = fields.optional({"num_key_value_heads"});
  stack.head_size = fields.optional({"head_dim", "d_kv", "d_head"});
  if (model.kind == "swin") {
    stack.hidden = fields.required({"embed_dim"});
    model.image_size = fields.required({"image_size"});
    model.window = fields.required({"window_size"});
  }
  if (stack.head_size == 0 && stack.hidden % stack.heads != 0)
    reject("hidden_size is {}, which num_attention_heads, {}, does not divide, and there is no head_dim", stack.hidden,
           stack.heads);
  if (stack.kv_heads != 0 && stack.heads % stack.kv_heads != 0)
    reject("num_key_value_heads is {}, which does not divide num_attention_heads, {}", stack.kv_heads, stack.heads);
  const Names ffn{"intermediate_size", "n_inner", "d_ff", "d_inner", "ffn_dim", "hidden_dim", "decoder_ffn_dim"};
  stack.ffn = model.kind == "llama" ? fields.required(ffn) : fields.optional(ffn);
  const bool has_logits = model.kind == "gpt" || model.kind == "t5" || model.kind == "decoder";
  model.vocabulary = has_logits ? fields.required({"vocab_size"}) : fields.optional({"vocab_size"});
  if (fields.optional({"kv_lora_rank"}) != 0) {
    model.latent = {fields.optional({"q_lora_rank"}), fields.required({"kv_lora_rank"}),
                    fields.required({"qk_nope_head_dim"}), fields.required({"qk_rope_head_dim"}),
                    fields.required({"v_head_dim"})};
  }
  if (model.kind != "moe") return model;
  model.shared_experts = fields.optional({"n_shared_experts"});
  model.experts = fields.required({"num_local_experts", "num_experts", "n_routed_experts"});
  model.top_k = fields.required({"num_experts_per_tok"});
  model.expert_ffn = fields.required({"moe_intermediate_size", "intermediate_size"});
  stack.ffn = fields.optional({"first_k_dense_replace"}) != 0 ? stack.ffn
                                                              : fields.optional({"shared_expert_intermediate_size"});
  return model;
}

}  // namespace

Model read_model_config(const std::filesystem::path& path) {
  const std::filesystem::path file = std::filesystem::is_directory(path) ? path / "config.json" : path;
  const std::string text = as_strict_json(read_text_file(file));
  try {
    const auto shallow = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
      if (depth > 32) reject("it is nested too deeply");
      return true;
    };
    return model_from(Json::parse(text, shallow, true, true));
  } catch (const std::exception& error) {
    reject("{}: {}", file.string(), error.what());
  }
}

}  // namespace warploom::cli
