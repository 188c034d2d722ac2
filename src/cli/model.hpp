// A model's sizes, and the products that running it takes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "warploom/activation.hpp"

namespace warploom::cli {

/// One stack of layers. A zero is derived from the others where that is usual.
struct Stack {
  std::int64_t heads = 0, kv_heads = 0, head_size = 0, hidden = 0, ffn = 0;
};

/// The sizes of DeepSeek's latent attention. With no `key_rank` there is none, and with no `query_rank` Q is direct.
struct Latent {
  std::int64_t query_rank = 0, key_rank = 0, plain_size = 0, rotated_size = 0, value_size = 0;
};

struct Model {
  std::string kind;  ///< One of `model_kinds`.
  Stack layers;
  Stack decoder;  ///< T5's. By default like its encoder.
  std::int64_t vocabulary = 0;
  std::int64_t memory_length = 0, memory_hidden = 0;  ///< What a decoder's cross-attention reads.
  std::int64_t image_size = 0, window = 0;
  std::int64_t experts = 0, top_k = 0, expert_ffn = 0, shared_experts = 0;
  Latent latent{};
  std::string dtype = "bfloat16";
  bool weights_transposed = false;
  std::optional<Activation> activation{};
};

/// How it is run.
struct Workload {
  std::vector<std::int64_t> batches{1}, lengths;
  /// For Llama-like models and mixtures of experts: the numbers of tokens, besides those that batches and lengths give.
  std::vector<std::int64_t> rows;
  std::int64_t beam = 1, tensor_parallel = 1;
  bool sparse = false;
};

struct ProductShape {
  std::string name;
  std::int64_t rows, columns, depth, batch = 1;
  std::string dtype{};             ///< One of `product_types`.
  bool weight_transposed = false;  ///< It lies as [depth, columns].
  bool gated = false, sparse = false;
  std::int64_t experts = 0;
  std::int64_t top_k = 0;  ///< Not zero if the rows are gathered.
};

inline constexpr std::int64_t kLargestSize = 1 << 30;

const std::vector<std::string>& model_kinds();
const std::vector<std::string>& product_types();

/// Each once. Refuses a model that lacks a size.
std::vector<ProductShape> shapes_of(const Model& model, const Workload& workload);
/// With the sizes that were left out.
Stack completed(Stack stack);
/// Drops repeats, and joins their names.
std::vector<ProductShape> distinct(const std::vector<ProductShape>& shapes);

/// Reads a Hugging Face config.json, or the one in a folder.
Model read_model_config(const std::filesystem::path& path);

/// The text of a file of up to 16 MiB, in UTF-8.
std::string read_text_file(const std::filesystem::path& path);

}  // namespace warploom::cli
