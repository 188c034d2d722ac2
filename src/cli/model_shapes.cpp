// The products of each kind of model. Those up to Swin are the ones that FasterTransformer's tuners take.
#include <algorithm>
#include <map>

#include "cli/model.hpp"
#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace warploom::cli {
namespace {

using Size = std::int64_t;

Size given(Size value, const char* flag) {
  if (value <= 0) reject("tune: this model needs --{}", flag);
  return value;
}

Size times(Size a, Size b) {
  if (b != 0 && a > kLargestSize / b) reject("tune: a size is {} x {}; the limit is {}", a, b, kLargestSize);
  return a * b;
}

/// Lists the products for one batch size and length.
class Lister {
 public:
  Lister(const Model& model, const Workload& workload, Size batch, Size length, std::vector<ProductShape>& shapes)
      : model_(model),
        workload_(workload),
        stack_(completed(model.layers)),
        batch_(batch),
        length_(length),
        dtype_(model.kind.ends_with("int8") ? "int8" : model.dtype),
        shapes_(shapes) {}

  void encoder() { encoder_layer(stack_, tokens()); }

  void decoder() {
    const Size hidden = stack_.hidden;
    decoder_layer("", stack_, beams());
    linear("memory", times(beams(), given(model_.memory_length, "memory-length")), share(hidden),
           model_.memory_hidden == 0 ? hidden : model_.memory_hidden);
    logits(beams(), hidden);
  }

  void gpt() {
    decoder_layer("prompt ", stack_, times(beams(), length()));
    attention(round_up(length(), 16), stack_.head_size, times(beams(), share(stack_.heads)));
    decoder_layer("", stack_, beams());
    logits(beams(), stack_.hidden);
  }

  void xlnet() {
    const Size matrices = times(batch_, share(stack_.heads));
    encoder();
    linear("position keys", times(2, length()), share(stack_.hidden), stack_.hidden);
    batched("position scores", length(), times(2, length()), stack_.head_size, matrices, false);
    batched("segment scores", length(), 2, stack_.head_size, matrices, false);
    batched("segment mix", length(), share(stack_.heads), 2, tokens(), true);
  }

  void t5() {
    const Stack& own = model_.decoder;
    const Stack decoder =
        completed({own.heads != 0 ? own.heads : stack_.heads, 0, own.head_size != 0 ? own.head_size : stack_.head_size,
                   own.hidden != 0 ? own.hidden : stack_.hidden, own.ffn != 0 ? own.ffn : stack_.ffn});
    encoder();
    decoder_layer("decoder ", decoder, beams());
    logits(beams(), decoder.hidden);
  }

  void swin() {
    const Size window = given(model_.window, "window"), across = given(model_.image_size, "image-size") / (4 * window);
    if (across == 0) reject("tune: the image size is {}; expected at least 4 windows of {}", model_.image_size, window);
    Size windows = times(batch_, times(across, across)), heads = stack_.heads;
    for (int stage = 1; stage <= 4 && windows > 0; ++stage, windows /= 4, heads *= 2) {
      const Size hidden = times(heads, stack_.head_size), rows = times(windows, times(window, window));
      const std::string prefix = fmt::format("stage {} ", stage);
      decoder_layer(prefix, {heads, heads, stack_.head_size, hidden, times(4, hidden)}, rows);
      if (stage < 4 || dtype_ != "int8")
        linear(prefix + "patch merge", std::max<Size>(rows / 4, 1), 2 * hidden, 4 * hidden);
      if (dtype_ != "int8") attention(window * window, stack_.head_size, times(windows, share(heads)));
    }
  }

  /// Fused and separate projections both, since engines differ.
  void llama() {
    std::vector<Size> counts = workload_.rows;
    if (counts.empty() && length_ == 0) counts = {1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192};
    if (length_ != 0 || batch_ > 1) counts.push_back(beams());
    if (length_ != 0) counts.push_back(times(beams(), length_));
    const Size hidden = stack_.hidden;
    for (const Size rows : counts) {
      model_.latent.key_rank == 0 ? projections(rows) : latent_projections(rows);
      if (model_.kind == "llama" || model_.layers.ffn != 0) gated_mlp(rows, stack_.ffn);
      if (model_.shared_experts != 0) gated_mlp(rows, times(model_.shared_experts, model_.expert_ffn));
      if (model_.kind == "moe") experts(rows);
      if (rows <= 256 && model_.vocabulary != 0) logits(rows, hidden);
    }
  }

 private:
  Size length() const { return given(length_, "length"); }
  Size tokens() const { return times(batch_, length()); }
  Size beams() const { return times(batch_, workload_.beam); }

  Size share(Size size) const {
    if (size % workload_.tensor_parallel != 0)
      reject("tune: --tensor-parallel is {}, which does not divide {}", workload_.tensor_parallel, size);
    return size / workload_.tensor_parallel;
  }

  ProductShape& linear(const std::string& name, Size rows, Size columns, Size depth) {
    return shapes_.emplace_back(
        ProductShape{name, rows, columns, depth, 1, dtype_, model_.weights_transposed, false, workload_.sparse});
  }

  /// Both factors are activations.
  void batched(const char* name, Size rows, Size columns, Size depth, Size batch, bool transposed) {
    shapes_.push_back({name, rows, columns, depth, batch, dtype_ == "int4" ? "bfloat16" : dtype_, transposed});
  }

  void attention(Size positions, Size head_size, Size matrices) {
    batched("scores", positions, positions, head_size, matrices, false);
    batched("values", positions, head_size, positions, matrices, true);
  }

  void logits(Size rows, Size hidden) {
    const Size columns = round_up(divide_up(given(model_.vocabulary, "vocabulary"), workload_.tensor_parallel),
                                  model_.kind == "llama" || model_.kind == "moe" ? 1 : 8);
    shapes_.push_back({"logits", rows, columns, hidden, 1, dtype_});
  }

  void decoder_layer(const std::string& prefix, const Stack& stack, Size rows) {
    const Size width = times(share(stack.heads), stack.head_size);
    linear(prefix + "qkv", rows, times(3, width), stack.hidden);
    linear(prefix + "attention out", rows, stack.hidden, width);
    linear(prefix + "ffn up", rows, share(stack.ffn), stack.hidden);
    linear(prefix + "ffn down", rows, stack.hidden, share(stack.ffn));
  }

  void encoder_layer(const Stack& stack, Size rows) {
    linear("q, k or v", rows, times(share(stack.heads), stack.head_size), stack.hidden);
    decoder_layer("", stack, rows);
    attention(length(), stack.head_size, times(batch_, share(stack.heads)));
  }

  void projections(Size rows) {
    const Size hidden = stack_.hidden, queries = times(share(stack_.heads), stack_.head_size);
    const Size keys = times(divide_up(stack_.kv_heads, workload_.tensor_parallel), stack_.head_size);
    linear("qkv", rows, queries + 2 * keys, hidden);
    linear("q", rows, queries, hidden);
    linear("k or v", rows, keys, hidden);
    linear("attention out", rows, hidden, queries);
  }

  void latent_projections(Size rows) {
    const Latent& own = model_.latent;
    const Size hidden = stack_.hidden, heads = share(stack_.heads);
    if (own.query_rank != 0) linear("q down", rows, own.query_rank, hidden);
    linear("q", rows, times(heads, own.plain_size + own.rotated_size), own.query_rank != 0 ? own.query_rank : hidden);
    linear("kv down", rows, own.key_rank + own.rotated_size, hidden);
    linear("kv up", rows, times(heads, own.plain_size + own.value_size), own.key_rank);
    linear("attention out", rows, hidden, times(heads, own.value_size));
  }

  void gated_mlp(Size rows, Size ffn) {
    linear("gate and up", rows, times(2, share(ffn)), stack_.hidden).gated = !workload_.sparse;
    linear("gate or up", rows, share(ffn), stack_.hidden);
    linear("down", rows, stack_.hidden, share(ffn));
  }

  void experts(Size rows) {
    const Size count = given(model_.experts, "experts"), top_k = given(model_.top_k, "top-k"),
               width = share(given(model_.expert_ffn, "expert-ffn"));
    shapes_.push_back(
        {"router", rows, count, stack_.hidden, 1, dtype_.find("float") == std::string::npos ? "bfloat16" : dtype_});
    shapes_.push_back({"experts' gate and up", times(rows, top_k), times(2, width), stack_.hidden, 1, dtype_, false,
                       true, false, count, top_k});
    shapes_.push_back(
        {"experts' down", times(rows, top_k), stack_.hidden, width, 1, dtype_, false, false, false, count});
  }

  const Model& model_;
  const Workload& workload_;
  Stack stack_;
  Size batch_, length_;
  std::string dtype_;
  std::vector<ProductShape>& shapes_;
};

const std::map<std::string, void (Lister::*)()> kListers{
    {"encoder", &Lister::encoder}, {"encoder-int8", &Lister::encoder}, {"decoder", &Lister::decoder},
    {"gpt", &Lister::gpt},         {"xlnet", &Lister::xlnet},          {"t5", &Lister::t5},
    {"swin", &Lister::swin},       {"swin-int8", &Lister::swin},       {"llama", &Lister::llama},
    {"moe", &Lister::llama}};

}  // namespace

Stack completed(Stack stack) {
  given(stack.heads, "heads");
  if (stack.head_size == 0) stack.head_size = given(stack.hidden / stack.heads, "head-size");
  if (stack.hidden == 0) stack.hidden = times(stack.heads, stack.head_size);
  if (stack.kv_heads == 0) stack.kv_heads = stack.heads;
  if (stack.ffn == 0) stack.ffn = times(4, stack.hidden);
  return stack;
}

const std::vector<std::string>& model_kinds() {
  static const std::vector<std::string> kinds = [] {
    std::vector<std::string> names;
    names.reserve(kListers.size());
    for (const auto& entry : kListers) names.push_back(entry.first);
    return names;
  }();
  return kinds;
}

const std::vector<std::string>& product_types() {
  static const std::vector<std::string> types{"float32", "float16", "bfloat16", "int8", "fp8", "int4"};
  return types;
}

std::vector<ProductShape> distinct(const std::vector<ProductShape>& shapes) {
  const auto key = [](const ProductShape& x) {
    return std::tuple(x.rows, x.columns, x.depth, x.batch, x.dtype, x.weight_transposed, x.gated, x.sparse, x.experts,
                      x.top_k);
  };
  std::map<decltype(key(shapes[0])), std::size_t> places;
  std::vector<ProductShape> kept;
  for (const ProductShape& shape : shapes) {
    const auto [place, is_new] = places.try_emplace(key(shape), kept.size());
    if (is_new) kept.push_back(shape);
    std::string& name = kept[place->second].name;
    if (name.size() < 40 && (name + "; ").find(shape.name + "; ") == std::string::npos) name += "; " + shape.name;
  }
  return kept;
}

std::vector<ProductShape> shapes_of(const Model& model, const Workload& workload) {
  std::vector<ProductShape> shapes;
  for (const Size batch : workload.batches) {
    for (const Size length : workload.lengths.empty() ? std::vector<Size>{0} : workload.lengths) {
      Lister lister(model, workload, batch, length, shapes);
      (lister.*kListers.at(model.kind))();
    }
  }
  return distinct(shapes);
}

}  // namespace warploom::cli
