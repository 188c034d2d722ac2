#include <regex>

#include "graph/graph_check.hpp"
#include "runtime/sealed.hpp"

namespace warploom::test {
namespace {

/// With each function over expressions that a file can name.
Graph graph_of_everything() {
  Graph graph;
  const Expr x = graph.input("x", bf16, {dynamic, 64}), w = graph.input("w", bf16, {32, 64}),
             n = graph.input("n", i32, {dynamic, 64}), gain = graph.scalar("gain"),
             experts = graph.input("experts", bf16, {4, 32, 64}), ends = graph.input("ends", i32, {4}),
             q = graph.input("q", f16, {2, dynamic, 4, 16});
  const Expr row = reduce(w, Reduction::mean, {0}), positive = abs(x) + 1;
  const Quantized<Expr> codes = quantize(x, {.format = QuantizedFormat::mxfp8});
  const Routing<Expr> routing{.ends = ends};
  const std::vector<Expr> outputs{
      where(x > 0 && (!(x >= 2) || x == 1) && x != 3, -x / gain - x % 2, -HUGE_VAL),
      floor_divide(x, 2) + floor_divide(n, 3) + (((n & 7) | (n ^ 1)) << 2 >> 1) + n % 5 * n,
      fma(floor(x), ceil(x), round(x)) + sqrt(positive) + rsqrt(positive) + pow(positive, gain) + log(positive) +
          log1p(positive),
      exp(x) + expm1(x) + sin(x) + cos(x) + tan(x) + tanh(x) + erf(x) + gelu(x) + silu(x) +
          minimum(x, maximum(x, -0.0)),
      cast(stop_gradient(x), f32) + index(x, 1) * size(x, 0) + broadcast(row, x),
      concatenate(split(slice(transpose(reshape(x, {dynamic, 8, 8})), 1, {1, {}, 2}), 2), 0),
      unpack_bits(pack_bits(x < 0), x),
      gradient(softplus(x), x),
      layer_norm(x, {}, row) + rms_norm(x, row, gain) + softmax(x, {.scale = 0.5, .mask = n > 0, .log = true}),
      activate(hadamard_rotate(x), Activation::silu, true),
      dequantize(codes),
      linear(codes, prune(w), {.dtype = f32}) + matmul(x, transpose(w)) + grouped_linear(x, experts, routing),
      grouped_weight_gradient(x, x, routing),
      complex_matmul(reshape(w, {32, 32, 2}), reshape(w, {32, 32, 2})),
      conv(q, reshape(slice(cast(w, f16), 0, {0, 1}), {2, 16, 1, 2}),
           {.sliding = {.padding = {1}, .channels_last = true}}),
      batch_norm(pool(q, Pooling::average, {1, 2}, {.padding_after = Dims{0, 1}}), {.training = true}),
      resample(max_pool_indices(q, {2}), Resampling::nearest, {3}, {2}),
      causal_conv1d(reshape(x, {dynamic, 32, 2}), w, {.activation = Activation::silu}),
      attention(
          q, q, q,
          {.causal = true, .window = {.left = 7}, .softcap = 9, .score_mod = [](auto s, auto, auto head, auto, auto) {
             return s + head;
           }})};
  for (const Expr& output : outputs) graph.output(fmt::format("y{}", graph.outputs().size()), output);
  return graph;
}

std::string text_of(const Graph& graph) {
  const std::string bytes = graph.save();
  return std::string(unseal_as("graph", bytes, "")[0]);
}

Graph load_text(const std::string& text) {
  return Graph::load(seal_as("graph", std::array<std::string_view, 1>{text}));
}

TEST(SavedGraph, KeepsEveryFunction) { EXPECT_TRUE(survives_saving(graph_of_everything())); }

TEST(SavedGraph, FormatOneStillLoads) {
  const Graph graph = load_text(R"({"calls": [
      {"call": "input", "operands": [], "options": {"dtype": "float32", "name": "x", "shape": [-1]}},
      {"call": "constant", "operands": [], "options": {"type": "real", "value": 3.0}},
      {"call": "multiply", "operands": [[0, 0], [1, 0]], "options": {}},
      {"call": "reduce", "operands": [[2, 0]], "options": {"axes": [], "keep_axes": false, "mode": "sum"}},
      {"call": "backward", "operands": [[0, 0], [3, 0]], "options": {"outputs": {"texts": ["y"]}, "prefix": "grad_",
       "seeded": {"texts": ["y"]}, "wrt": {"texts": ["x"]}}}],
    "inputs": [{"name": "grad_y", "value": [4, 1]}, {"name": "x", "value": [4, 2]}],
    "outputs": [{"name": "grad_x", "value": [4, 0]}]})");
  const Array x(f32, {2}, std::vector<double>{5, 6}), seed(f32, {}, std::vector<double>{2}), gradient(f32, {2});
  lazily(graph).run({{"grad_y", seed}, {"x", x}, {"grad_x", gradient}});
  EXPECT_EQ(gradient.values(), (std::vector<double>{6, 6}));
}

TEST(SavedGraph, KeysIgnoreRepeatsUnlessAGradientCanTell) {
  const auto key = [](bool repeats, bool differentiates, double number = 2) {
    Graph graph;
    const Expr x = graph.input("x", f32, {4}), part = x * number, y = part + (repeats ? x * number : part);
    graph.output("y", differentiates ? gradient(y, part) : y);
    return graph.key();
  };
  EXPECT_EQ(key(true, false), key(false, false));
  EXPECT_NE(key(true, true), key(false, true));
  EXPECT_NE(key(false, false), key(false, false, std::nextafter(2, 3)));
}

TEST(SavedGraph, RefusesWhatItCannotHold) {
  const Array table(f32, {2});
  Graph graph, chain;
  const Expr q = graph.input("q", f16, {1, 8, 2, 16});
  graph.output("y", attention(q, q, q, {.score_mod = [&](auto s, auto, auto head, auto, auto) {
                                return s + lookup(table, {head});
                              }}));
  EXPECT_TRUE(fails_with("looks up a tensor", [&] { graph.save(); }));
  Expr x = chain.input("x", f32, {4});
  for (int i = 0; i < 50'000; ++i) x = index(x, 0);
  chain.output("y", x);
  EXPECT_TRUE(fails_with("a chain of over 2000 calls", [&] { chain.save(); }));
}

TEST(SavedGraph, AnyDamageIsNamed) {
  const std::string whole = lazily(graph_of_everything()).save(std::vector<Device>{});
  EXPECT_TRUE(fails_with("newer format", [&] { Graph::load("warploom graph 2" + whole.substr(16)); }));
  EXPECT_TRUE(fails_with("not a saved plan", [&] { PlanOptions::load(whole); }));
  EXPECT_TRUE(fails_with("no function 'warp'", [&] {
    load_text(std::regex_replace(text_of(graph_of_everything()), std::regex("\"erf\""), "\"warp\""));
  }));
  Random random(3);
  for (int round = 0; round < 500; ++round)
    EXPECT_TRUE(fails_with("what is to be loaded", [&] { GraphPlan::load(random.damaged(whole)); }));
}

/// With a checksum that fits, so that the parser and the functions' own checks meet it.
TEST(SavedGraph, AnyEditLoadsOrIsRefused) {
  const std::string whole = text_of(graph_of_everything());
  const std::regex pattern(R"(-?\d+(\.\d+)?|true|false|null|"\w+"(?!:))");
  const std::vector<std::smatch> tokens(std::sregex_iterator(whole.begin(), whole.end(), pattern), {});
  Random random(GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 4);
  const auto any = [&] { return tokens[random.between(0, static_cast<int>(tokens.size()) - 1)]; };
  int loaded = 0;
  for (int round = 0; round < 1500; ++round) {
    const std::smatch token = any();
    const std::string other =
        random.chance(0.6)
            ? any().str()
            : random.pick({"-1", "0", "2147483647", "-2147483648", "9223372036854775807", "1e308", "[]", "null"});
    const std::string text =
        round % 8 == 0 ? random.damaged(whole) : std::string(whole).replace(token.position(), token.length(), other);
    try {
      lazily(load_text(text));
      ++loaded;
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::invalid_argument) << error.what();
    }
  }
  EXPECT_GT(loaded, 100);
  EXPECT_LT(loaded, 1400);
}

class Strictly {
 public:
  Strictly() { forbid_compiling(); }
  ~Strictly() { forbid_compiling(false); }
  Strictly(const Strictly&) = delete;
  Strictly& operator=(const Strictly&) = delete;
};

TEST(SavedPlan, BringsTheKernelsOfAGraph) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {dynamic, 64});
  graph.output("y", linear(cast(rms_norm(x, {}, 0.3125), bf16), graph.input("w", bf16, {48, 64})) * 0.8125);
  const std::string bytes = graph.compile({.name = "layer", .batch_invariant = true, .lazy = true}).save({}, 9);
  const Strictly strictly;
  const GraphPlan plan = GraphPlan::load(bytes);
  EXPECT_EQ(plan.options().name, "layer");
  EXPECT_TRUE(plan.options().batch_invariant);
  for (const int rows : {1, 9})
    EXPECT_TRUE(matches_reference(plan, {.tensors = {{"x", {{rows, 64}}}, {"w", {{48, 64}}}}, .tolerance = 4e-3}));
}

TEST(SavedPlan, BringsAnEngineItsKnobsAndItsKernels) {
  Buffer x(bf16, {1, 9, 1, 24}, [](const Dims&i) { return std::sin(i[1] * 24 + i[3]); }), out(bf16, {1, 9, 1, 24});
  const Tensor q = x.on(Side::device), none(nullptr, bf16, q.shape());
  PlanOptions choices = PlanOptions::parse("portable:block_keys=32");
  choices.target = gpu_info(gpu()).architecture;
  const AttentionPlan made(none, none, none, none, {.causal = true}, choices);
  const std::string bytes = made.save();
  const AttentionPlan plan(out.on(Side::device), q, q, q, {.causal = true}, PlanOptions::load(bytes));
  EXPECT_EQ(plan.to_string(), made.to_string());
  plan.run(out.on(Side::device), q, q, q, {.causal = true});
  EXPECT_EQ(out.values(Side::device)[5], x.values(Side::device)[5]);
  Random random(6);
  for (int round = 0; round < 300; ++round)
    EXPECT_TRUE(fails_with("what is to be loaded", [&] { PlanOptions::load(random.damaged(bytes)); }));
}

TEST(TargetGpu, ChecksCallsAndHoldsNoValues) {
  const Device target = target_gpu(typical_gpu(86));
  EXPECT_EQ(target, target_gpu(typical_gpu(86)));
  EXPECT_NE(target, target_gpu(typical_gpu(80)));
  const Array x(bf16, {4, 64}, target);
  EXPECT_TRUE(fails_with("expected", [&] { linear(x, Tensor(x), Tensor(x)); }));
  EXPECT_TRUE(fails_with("has no values", [&] { x.values(); }));
  EXPECT_TRUE(fails_with("no kernels to bundle", [&] { compile_bundle("unused", {}, [] {}); }));
  EXPECT_TRUE(fails_with("expected a target_gpu", [&] { lazily(graph_of_everything()).rehearse(gpu()); }));
}

}  // namespace
}  // namespace warploom::test
