#pragma once

#include "support/buffer.hpp"

namespace warploom::test {

/// An attention call, described by its sizes and options, on seeded random data.
struct Scenario {
  DType dtype = bf16;
  int batch = 1, queries = 64, keys = 64, heads = 2, key_heads = 0, value_heads = 0;  ///< Zero follows the one before.
  int channels = 64, value_channels = 0;
  AttentionOptions options{};  ///< Only those that are not tensors.
  std::optional<Dims> bias{}, mask{};
  bool float32_bias = false, alibi = false, sinks = false, statistics = false;

  /// For int8 or FP8: the scales' shapes, for q and the output's gradient, k and v. They make values about normal.
  std::array<Dims, 3> scales{};
  DType scale_type = f32;
  std::optional<DType> result_type{};  ///< Of the output and the gradients. An 8-bit one has a scale.
  bool amax = false;

  std::optional<Dims> dropout_mask{}, block_mask{};
  /// Sets the rules in the options. It may look up the tensors of `tables`, which are given to it in order.
  std::function<void(AttentionOptions&, std::span<const Tensor>)> rules{};
  struct Table {
    DType dtype;
    Dims shape;
    Buffer::Filler values{};
  };
  std::vector<Table> tables{};

  /// Lengths for each sequence. What lies past them is NaN. A packed side ignores `queries` or `keys`.
  std::vector<int> query_lengths{}, key_lengths{};
  bool packed_queries = false, packed_keys = false;
  int spare_tokens = 0;  ///< Packed rows after the last sequence.

  Layout input_layout{}, output_layout{.offset = 64}, score_layout{};
  Buffer::Filler q_values{}, k_values{}, bias_values{}, mask_values{};
  unsigned seed = 0;

  bool has_codes() const { return size_of(dtype) == 1; }
  DType out_type() const { return result_type.value_or(has_codes() ? bf16 : dtype); }
  /// What 8-bit arithmetic adds to the relative error of a row.
  double coarseness() const;
};

/// How large the codes of normal values are made.
inline double code_spread(DType type) { return type == i8 ? 32 : size_of(type) == 1 ? 4 : 1; }

/// A scenario's tensors, on the GPU and in float64.
class AttentionCall {
 public:
  explicit AttentionCall(const Scenario& scenario);

  /// Runs on the GPU with `engine`, or eagerly if that is empty.
  void run(const std::string& engine = "", Stream stream = {});
  /// Compares every result with the CPU reference, and checks the memory around it.
  testing::AssertionResult matches_reference();
  AttentionOptions options(Side side);

  Scenario scenario;
  std::map<std::string, Buffer> buffers;

  Tensor tensor(const char* name, Side side = Side::device) { return buffers.at(name).on(side); }
  std::vector<double> result(const char* name = "out") { return buffers.at(name).values(Side::device); }
  /// Replaces lengths or offsets with any values.
  void set_indices(const char* name, const std::vector<int>& values);

  std::vector<Buffer> tables;

 protected:
  void add_scales(const char* name, const Dims& shape, DType codes, Random& random);

 private:
  void add_side(const char* lengths_name, const char* offsets_name, const std::vector<int>& lengths, bool packed);
};

testing::AssertionResult is_right(const Scenario& scenario, const std::string& engine);

/// Rules that read every argument, and tables by a pair of indices, by none, and by the key.
void learned_rules(AttentionOptions& options, std::span<const Tensor> tables);
std::vector<Scenario::Table> learned_tables(int keys);

/// One set of options, which is few kernels, and many shapes for it.
class RandomScenarios {
 public:
  explicit RandomScenarios(int seed, bool eight_bits = false);
  const Scenario& next();

  std::string engine;

 private:
  Random random_;
  Scenario scenario_;
  bool window_ = false, softcap_ = false, bias_ = false, mask_ = false, ragged_ = false;
};

/// Runs each test once for each engine, and skips those that this GPU lacks.
class EachEngine : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "hopper" && !on_hopper()) GTEST_SKIP() << "needs a Hopper GPU";
  }
};

#define WL_FOR_EACH_ENGINE(suite)     \
  class suite : public EachEngine {}; \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values("hopper", "portable"), [](const auto& info) { return info.param; })

}  // namespace warploom::test
