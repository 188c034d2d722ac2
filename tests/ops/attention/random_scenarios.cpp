#include "ops/attention/scenario.hpp"

namespace warploom::test {

void learned_rules(AttentionOptions& options, std::span<const Tensor> tables) {
  options.score_mod = [&](const Expr& score, const Expr& batch, const Expr& head, const Expr& query, const Expr& key) {
    const Expr relative = lookup(tables[0], {head % 2, clamp(key - query, -20, 20)});
    return score * (1 + 0.1 * lookup(tables[1], {})) + relative * tanh(score / 4) - (query - key) * 0.001 * (batch + 1);
  };
  options.mask_mod = [&](const Expr& /*batch*/, const Expr& head, const Expr& query, const Expr& key) {
    return (query / 100 + head < 2 || key % 7 != 0) && lookup(tables[2], {key});
  };
}

std::vector<Scenario::Table> learned_tables(int keys) {
  return {{bf16, {2, 41}}, {f32, {}}, {boolean, {keys}, [](const Dims& at) { return at[0] / 128 == 1 ? 0 : 1; }}};
}

RandomScenarios::RandomScenarios(int seed, bool eight_bits) : random_(seed) {
  scenario_ = {.dtype = random_.pick({bf16, bf16, f16, f16, f32}),
               .channels = 8 * random_.pick({2, 5, 8, 10, 16, 20, 32}),
               .value_channels = random_.chance(0.3) ? 8 * random_.between(2, 36) : 0,
               .options = {.causal = random_.chance(0.5)},
               .alibi = random_.chance(0.3),
               .sinks = random_.chance(0.3),
               .statistics = random_.chance(0.5),
               .seed = 100U * seed};
  for (bool* option : {&window_, &softcap_, &bias_, &mask_}) *option = random_.chance(0.3);
  ragged_ = random_.chance(0.5);
  engine = random_.chance(0.25) ? "portable" : "";
  scenario_.options.dropout = random_.chance(0.25) ? 0.2 : 0;
  scenario_.options.deterministic = random_.chance(0.3);
  if (eight_bits) {
    scenario_.dtype = random_.pick({i8, e4m3, e4m3, e5m2});
    scenario_.channels = 16 * random_.pick({2, 4, 5, 8, 8, 12, 16});
    if (random_.chance(0.5)) scenario_.result_type = scenario_.dtype;
    scenario_.amax = random_.chance(0.5);
  }
  if (!random_.chance(0.25)) return;
  scenario_.rules = learned_rules;
  scenario_.tables = learned_tables(500);
}

const Scenario& RandomScenarios::next() {
  Scenario& s = scenario_;
  const int longest = simulated() ? 280 : 600;
  ++s.seed;
  s.batch = random_.between(1, 3);
  s.key_heads = random_.between(1, 2);
  s.heads = s.key_heads * random_.between(1, 3);
  s.queries = random_.between(2, longest);
  s.keys = random_.between(2, longest);
  s.options.alignment = random_.pick({Alignment::bottom_right, Alignment::top_left});
  s.input_layout = {random_.chance(0.5) ? std::vector{0, 2, 1, 3} : std::vector<int>{}, 8 * random_.between(0, 2),
                    8 * random_.between(0, 2)};
  if (s.has_codes()) {
    s.input_layout.padding *= 2, s.input_layout.offset *= 2;
    s.scales = {Dims{s.heads, 1}, Dims{s.key_heads, 1}, Dims{}};
  }
  s.score_layout = {.padding = random_.between(0, 1), .offset = random_.between(0, 2)};
  if (window_) s.options.window = {random_.between(0, 200), random_.between(0, 200)};
  if (softcap_) s.options.softcap = random_.between(1, 60);
  const auto score_shape = [&] {
    const auto maybe = [&](int size) { return random_.chance(0.7) ? size : 1; };
    return Dims{maybe(s.batch), maybe(s.heads), maybe(s.queries), s.keys};
  };
  if (bias_) s.bias = score_shape();
  if (mask_) s.mask = score_shape();
  if (ragged_) {
    s.query_lengths.resize(s.batch);
    s.key_lengths.resize(s.batch);
    for (int& length : s.query_lengths) length = random_.between(0, s.queries);
    for (int& length : s.key_lengths) length = random_.between(0, s.keys);
    s.packed_queries = random_.chance(0.5);
    s.packed_keys = random_.chance(0.5);
    s.spare_tokens = random_.between(1, 40);
  }
  return s;
}

}  // namespace warploom::test
