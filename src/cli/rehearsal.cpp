#include "cli/rehearsal.hpp"

#include "cli/trial_product.hpp"
#include "core/arithmetic.hpp"
#include "warploom/warploom.hpp"

namespace warploom::cli {
namespace {

using Size = std::int64_t;

class Rehearsal {
 public:
  Rehearsal(const Model& model, Size tensor_parallel, Device target)
      : model_(model),
        stack_(completed(model.layers)),
        ranks_(tensor_parallel),
        target_(target),
        type_(is_floating(input_type_for(model.dtype)) ? input_type_for(model.dtype) : bf16),
        is_llama_(model.kind == "llama" || model.kind == "moe") {}

  void products(Size tokens) const {
    Model model = model_;
    model.memory_length = tokens;
    const Workload workload{.batches = {model.kind == "swin" ? std::min<Size>(tokens, 256) : 1},
                            .lengths = {tokens},
                            .tensor_parallel = ranks_};
    for (const ProductShape& shape : shapes_of(model, workload)) {
      if (shape.batch > 1) continue;  // Attention does those.
      const auto is = [&](const char* part) { return shape.name.find(part) != std::string::npos; };
      const bool is_dense = shape.experts == 0, bias = !is_llama_ && model.kind != "t5" && !is("logits");
      trial_product(shape, target_, {.bias = bias, .activation = shape.gated ? model.activation : std::nullopt})();
      if (is("qkv") && is_llama_) trial_product(shape, target_, {.bias = true})();
      if (is("ffn up")) trial_product(shape, target_, {.bias = bias, .activation = model.activation})();
      if (is_dense && (is("attention out") || is("down")))
        trial_product(shape, target_, {.bias = bias, .residual = true})();
    }
  }

  void norms(Size tokens) const {
    const Tensor weight = tensor({stack_.hidden});
    for (const Tensor& x : {tensor({tokens, stack_.hidden}), tensor({1, tokens, stack_.hidden})}) {
      if (is_llama_ || model_.kind == "t5") {
        rms_norm(x, x, weight);
      } else {
        layer_norm(x, x, weight, weight);
      }
    }
  }

  void attend(Size batch, Size length) const {
    const Size heads = divide_up(stack_.heads, ranks_), kv_heads = divide_up(stack_.kv_heads, ranks_),
               width = stack_.head_size;
    const Tensor q = tensor({batch, length, heads, width}), k = tensor({batch, length, kv_heads, width}),
                 packed_q = tensor({batch * length, heads, width}),
                 packed_k = tensor({batch * length, kv_heads, width}), lengths = integers({batch}),
                 offsets = integers({batch + 1});
    const bool generates = is_llama_ || model_.kind == "gpt";
    attention(q, q, k, k, {.causal = generates});
    attention(packed_q, packed_q, packed_k, packed_k,
              {.causal = generates, .cu_seqlens_q = offsets, .cu_seqlens_k = offsets});
    if (!generates) return;
    const CacheSpec spec{.kv_heads = static_cast<int>(kv_heads), .head_dim = static_cast<int>(width), .dtype = type_};
    const Size pages = divide_up<Size>(length, spec.page_size);
    const KVCache cache({nullptr, u8, {batch * pages, spec.page_bytes()}, target_}, spec);
    const Tensor table = integers({batch, pages});
    const std::optional rope = is_llama_ ? std::optional(Rope{}) : std::nullopt;
    paged_attention(q, q, cache, table, lengths, {.k = k, .v = k, .rope = rope});
    paged_attention(packed_q, packed_q, cache, table, lengths,
                    {.k = packed_k, .v = packed_k, .cu_seqlens_q = offsets, .rope = rope});
  }

 private:
  Tensor tensor(const Dims& shape) const { return {nullptr, type_, shape, target_}; }
  Tensor integers(const Dims& shape) const { return {nullptr, i32, shape, target_}; }

  const Model& model_;
  Stack stack_;
  Size ranks_;
  Device target_;
  DType type_;
  bool is_llama_;
};

}  // namespace

void rehearse_model(const Model& model, Size tensor_parallel, Size largest, Device target) {
  const Rehearsal rehearsal(model, tensor_parallel, target);
  for (Size tokens = 1; tokens <= largest; ++tokens) {
    rehearsal.products(tokens);
    rehearsal.norms(tokens);
    rehearsal.attend(tokens, 1);
    for (Size batch = 1; batch * tokens <= largest; batch *= 4) rehearsal.attend(batch, tokens);
  }
}

}  // namespace warploom::cli
