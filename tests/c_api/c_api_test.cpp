// Each C function against its C++ namesake. The shell is the same on every device, so most of this runs on the CPU.
#include "runtime/gpu.hpp"
#include "runtime/handles.hpp"
#include "support/support.hpp"
#include "warploom/warploom.h"

namespace warploom::test {
namespace {

#define EXPECT_OK(status) EXPECT_EQ(status, WL_OK) << wl_last_error()

/// Both an `Array` and a `wl_tensor*`.
struct Both : Array {
  explicit Both(const Array& array)
      : Array(array), view{data(), static_cast<wl_dtype>(dtype()), device().gpu_index, rank()} {
    std::ranges::copy(shape(), view.shape);
  }
  operator const wl_tensor*() const { return &view; }

  wl_tensor view;
};

struct List {
  List(std::initializer_list<wl_option> given) : options(given) { options.emplace_back(); }
  operator const wl_option*() const { return options.data(); }

  std::vector<wl_option> options;
};

class CApi : public testing::Test {
 protected:
  Both noise(const Dims& shape, DType dtype = f32) {
    std::vector<double> values(Tensor(nullptr, dtype, shape).element_count());
    for (double& value : values) value = random.normal();
    return Both({dtype, shape, values, device});
  }
  Both integers(const Dims& shape, const std::vector<double>& values) { return Both({i32, shape, values, device}); }
  Both like(const wl_tensor& layout) {
    return noise(Dims(std::span(layout.shape, layout.rank)), static_cast<DType>(layout.dtype));
  }

  /// Each of `outputs` must get the same values from both calls, and other values than it had.
  void same(const std::vector<Array>& outputs, const std::function<wl_status()>& c, const std::function<void()>& cpp,
            int line = __builtin_LINE()) {
    const auto values = [&] {
      std::vector<std::vector<double>> all;
      all.reserve(outputs.size());
      for (const Array& output : outputs) all.push_back(output.values());
      return all;
    };
    const auto before = values();
    EXPECT_OK(c()) << " at line " << line;
    const auto got = values();
    cpp();
    EXPECT_EQ(got, values()) << "at line " << line;
    for (std::size_t i = 0; i < got.size(); ++i) EXPECT_NE(got[i], before[i]) << "at line " << line;
  }

  static testing::AssertionResult refuses(wl_status status, std::string_view text) {
    if (status == WL_INVALID_ARGUMENT && std::string_view(wl_last_error()).find(text) != std::string::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "status " << status << ": " << wl_last_error();
  }

  static wl_expr* apply(const char* function, std::vector<wl_expr*> operands, const wl_option* options = nullptr) {
    wl_expr* result = nullptr;
    EXPECT_OK(wl_apply(function, operands.data(), operands.size(), options, &result));
    return result;
  }

  Random random{1};
  Device device = cpu;
};

TEST_F(CApi, WrongArgumentsAreNamed) {
  const Both x = noise({1, 4, 1, 8}), out = noise(x.shape());
  const std::vector<double> before = out.values();
  const auto attend = [&](const List& options) { return wl_attention(out, x, x, x, options, nullptr); };
  EXPECT_TRUE(refuses(attend({wl_flag("casual", true)}), "attention: it has no option 'casual'"));
  EXPECT_TRUE(refuses(attend({wl_integer("window.", 1)}), "no option 'window.'"));
  EXPECT_TRUE(refuses(attend({wl_real("window.left", 1.5)}), "window.left is 1.5; expected an integer"));
  EXPECT_TRUE(refuses(attend({wl_text("alignment", "left")}), "expected one of bottom_right, top_left"));
  EXPECT_TRUE(refuses(attend({wl_real("scale", 1), wl_real("scale", 2)}), "scale is given twice"));
  EXPECT_TRUE(refuses(attend({wl_option{"scale", 99}}), "of kind 99"));
  EXPECT_TRUE(refuses(wl_attention(out, x, nullptr, x, nullptr, nullptr), "k is NULL"));
  EXPECT_TRUE(refuses(wl_graph_create(nullptr), "graph is NULL"));
  for (const auto& [wrong, text] : {std::pair{wl_tensor{.dtype = 77}, "type of x is 77"},
                                    {{.rank = 9}, "x has 9 axes"},
                                    {{.device = -5}, "device of x is -5"}})
    EXPECT_TRUE(refuses(wl_softmax(out, &wrong, nullptr, nullptr), text));
  EXPECT_EQ(wl_synchronize(999, nullptr), WL_UNAVAILABLE);
  EXPECT_EQ(out.values(), before);
}

TEST_F(CApi, AttentionAndItsGradients) {
  const Both q = noise({2, 6, 2, 8}), out = noise(q.shape()), lse = noise({2, 2, 6}), table = noise({2}),
             bias = noise({6, 6});
  wl_expr *score = nullptr, *head = nullptr, *found = nullptr;
  wl_rule* rule = nullptr;
  EXPECT_OK(wl_variable("score", WL_TYPE_REAL, &score));
  EXPECT_OK(wl_variable("head", WL_TYPE_INTEGER, &head));
  EXPECT_OK(wl_lookup(noise({2}), &head, 1, &found));
  wl_expr* formula = apply("multiply", {score, found});
  EXPECT_OK(wl_rule_create(formula, &rule));
  EXPECT_OK(wl_rule_rebind(rule, table, 1));
  for (wl_expr* done : {score, head, found, formula}) wl_expr_destroy(done);

  List given{wl_flag("causal", true),      wl_integer("window.left", 3),    wl_integer("scale", 2),
             wl_with_tensor("bias", bias), wl_with_tensor("mask", nullptr), wl_with_rule("score_mod", rule),
             wl_with_tensor("lse", lse)};
  const AttentionOptions options{.causal = true,
                                 .scale = 2,
                                 .window = {.left = 3},
                                 .bias = bias,
                                 .score_mod = [&](auto s, auto, auto h, auto, auto) { return s * lookup(table, {h}); },
                                 .lse = lse};
  same(
      {out, lse}, [&] { return wl_attention(out, q, q, q, given, nullptr); },
      [&] { attention(out, q, q, q, options); });

  const Both dq = noise(q.shape()), dk = noise(q.shape()), dv = noise(q.shape()), dbias = noise({6, 6}),
             dtable = noise({2});
  given.options.insert(given.options.begin(),
                       {wl_with_tensor("grad.bias", dbias), wl_with_tensor("grad.looked_up.0", dtable)});
  same(
      {dq, dk, dv, dbias, dtable}, [&] { return wl_attention_backward(dq, dk, dv, q, out, q, q, q, given, nullptr); },
      [&] {
        attention_backward({.q = dq, .k = dk, .v = dv, .bias = dbias, .looked_up = {dtable}}, q, out, q, q, q, options);
      });
  wl_rule_destroy(rule);

  const Both merged = noise(q.shape()), merged_lse = noise(lse.shape()), qkv = noise({2, 6, 2, 3, 8}),
             blocks = noise({1, 1, 1, 1}, u8);
  same(
      {merged, merged_lse}, [&] { return wl_merge_attention(merged, merged_lse, out, lse, q, lse, nullptr); },
      [&] {
        merge_attention({merged, merged_lse}, {out, lse}, {q, lse});
      });
  same(
      {out}, [&] { return wl_qkv_attention(out, qkv, 0, nullptr, nullptr); }, [&] { qkv_attention(out, qkv, 0); });
  const Both mask({boolean, {1, 1}, std::vector<double>{1}});
  same(
      {blocks}, [&] { return wl_block_mask(blocks, 128, 128, List{wl_with_tensor("mask", mask)}, nullptr); },
      [&] { block_mask(blocks, 128, 128, {.mask = mask}); });
}

TEST_F(CApi, ThePagedCache) {
  const List spec{wl_integer("page_size", 4), wl_integer("head_dim", 8), wl_text("dtype", "float32")};
  std::int64_t bytes = 0;
  EXPECT_OK(wl_cache_page_bytes(spec, &bytes));
  const Both storage = noise({3, bytes}, u8), k = noise({1, 3, 1, 8}), v = noise(k.shape()), out = noise(k.shape()),
             second = noise(k.shape()), table = integers({1, 2}, {1, 0}), zero = integers({1}, {0}),
             two = integers({1}, {2}), three = integers({1}, {3}), six = integers({1}, {6}),
             slots = integers({1, 3}, {8, 9, 11});
  const KVCache own(storage, {.page_size = 4, .head_dim = 8, .dtype = f32});
  wl_cache* cache = nullptr;
  EXPECT_OK(wl_cache_create(storage, spec, &cache));
  same(
      {storage}, [&] { return wl_cache_append(cache, k, v, table, zero, nullptr, nullptr); },
      [&] { own.append(k, v, table, zero); });
  same(
      {storage}, [&] { return wl_cache_write(cache, k, v, slots, nullptr); }, [&] { own.write(k, v, slots); });
  same(
      {storage}, [&] { return wl_cache_copy_pages(cache, two, zero, nullptr); }, [&] { own.copy_pages(two, zero); });
  same(
      {out, second}, [&] { return wl_cache_gather(cache, out, second, table, three, nullptr, nullptr); },
      [&] { own.gather(out, second, table, three); });
  same(
      {out},
      [&] {
        return wl_paged_attention(out, k, cache, table, six,
                                  List{wl_with_tensor("k", v), wl_with_tensor("v", k), wl_real("rope.base", 50)},
                                  nullptr);
      },
      [&] { paged_attention(out, k, own, table, six, {.k = v, .v = k, .rope = Rope{.base = 50}}); });
  same(
      {out},
      [&] {
        return wl_apply_rope(out, k, List{wl_flag("interleaved", true), wl_with_tensor("starts", six)}, nullptr);
      },
      [&] { apply_rope(out, k, {.interleaved = true}, {.starts = six}); });
  wl_cache_destroy(cache);
}

TEST_F(CApi, Rows) {
  const Both x = noise({4, 32}), w = noise({32}), out = noise(x.shape()), dx = noise(x.shape()), dw = noise({32}),
             mean = noise({4, 1}), rstd = noise({4, 1}), turned = noise({32, 4});
  same(
      {out, mean, rstd},
      [&] {
        return wl_layer_norm(out, x, w, nullptr, List{wl_with_tensor("mean", mean), wl_with_tensor("rstd", rstd)},
                             nullptr);
      },
      [&] { layer_norm(out, x, w, {}, {.mean = mean, .rstd = rstd}); });
  same(
      {dx, dw},
      [&] {
        return wl_norm_backward(
            dx, out, x, rstd,
            List{wl_with_tensor("weight", w), wl_with_tensor("mean", mean), wl_with_tensor("grad.weight", dw)},
            nullptr);
      },
      [&] {
        norm_backward({dx, dw}, out, {x, w, mean, rstd});
      });
  same(
      {out}, [&] { return wl_rms_norm(out, x, w, w, List{wl_real("clamp.low", 0.25)}, nullptr); },
      [&] {
        rms_norm(out, x, w, w, {.clamp = {{0.25, HUGE_VAL}}});
      });
  same(
      {out}, [&] { return wl_softmax(out, x, List{wl_flag("log", true)}, nullptr); },
      [&] { softmax(out, x, {.log = true}); });
  same(
      {dx}, [&] { return wl_softmax_backward(dx, x, out, nullptr, nullptr); }, [&] { softmax_backward(dx, x, out); });
  same(
      {out}, [&] { return wl_activate(out, x, "silu", List{wl_with_tensor("bias", w)}, nullptr); },
      [&] { activate(out, x, Activation::silu, {.bias = w}); });
  same(
      {dx, dw},
      [&] { return wl_activate_backward(dx, out, x, "gelu", List{wl_with_tensor("out.column_sums", dw)}, nullptr); },
      [&] {
        activate_backward({dx, &dw}, out, x, Activation::gelu);
      });
  same(
      {out}, [&] { return wl_hadamard_rotate(out, x, nullptr, nullptr); }, [&] { hadamard_rotate(out, x); });
  same(
      {turned}, [&] { return wl_transpose(turned, x, nullptr, nullptr); }, [&] { transpose(turned, x); });
  const Both history = noise({3}), scale = noise({}), next = noise({3}), next_scale = noise({}),
             amax({f32, {}, std::vector<double>{7}});
  same(
      {next, next_scale},
      [&] { return wl_update_scaling(next, next_scale, history, scale, amax, List{wl_integer("margin", 1)}, nullptr); },
      [&] {
        update_scaling({next, next_scale}, {history, scale}, amax, {.margin = 1});
      });
}

TEST_F(CApi, QuantisedValuesAndProducts) {
  const Both x = noise({4, 64}, bf16), w = noise({32, 64}, bf16), out = noise({4, 32}, bf16),
             back = noise(x.shape(), bf16), bias = noise({32}, bf16);
  wl_tensor layouts[3];
  EXPECT_OK(wl_quantized_layout(x, List{wl_text("format", "mxfp8")}, "data", &layouts[0]));
  EXPECT_OK(wl_quantized_layout(x, List{wl_text("format", "mxfp8")}, "scales", &layouts[1]));
  EXPECT_TRUE(refuses(wl_quantized_layout(x, nullptr, "tensor_scale", &layouts[2]), "no part 'tensor_scale'"));
  const Both codes = like(layouts[0]), scales = like(layouts[1]);
  const Quantized<Tensor> parts{{QuantizedFormat::mxfp8}, codes, scales};
  const List as_out{wl_text("out.how.format", "mxfp8"), wl_with_tensor("out.scales", scales)},
      as_x{wl_text("x.how.format", "mxfp8"), wl_with_tensor("x.scales", scales)};
  const wl_option* lists[] = {as_out};
  same(
      {codes}, [&] { return wl_quantize_many(1, codes, back, lists, nullptr); }, [&] { quantize(parts, back); });
  same(
      {codes}, [&] { return wl_quantize(codes, x, as_out, nullptr); }, [&] { quantize(parts, x); });
  same(
      {back}, [&] { return wl_dequantize(back, codes, as_x, nullptr); }, [&] { dequantize(back, parts); });
  same(
      {out}, [&] { return wl_linear(out, codes, w, as_x, nullptr); }, [&] { linear(out, parts, w); });

  const List format{wl_integer("group", 32)};
  EXPECT_OK(wl_weight_layout(w, format, &layouts[0], &layouts[1], &layouts[2]));
  const Both nibbles = like(layouts[0]), steps = like(layouts[1]), zeros = like(layouts[2]);
  const Factor<Tensor> weight(nibbles, {Packing::uint4, 1, 32}, steps, zeros);
  const Both qweight = noise({8, 32}, i32), qzeros = noise({2, 4}, i32), given = noise({2, 32}, bf16);
  same(
      {nibbles, steps},
      [&] { return wl_import_weight(nibbles, steps, zeros, "gptq", qweight, qzeros, given, format, nullptr); },
      [&] { import_weight(weight, Checkpoint::gptq, qweight, qzeros, given); });
  same(
      {nibbles, steps, zeros}, [&] { return wl_quantize_weight(nibbles, steps, zeros, w, format, nullptr); },
      [&] { quantize_weight(weight, w); });
  const List options{wl_text("weight.format.packing", "uint4"),
                     wl_integer("weight.format.block_columns", 32),
                     wl_with_tensor("weight.scales", steps),
                     wl_with_tensor("weight.zeros", zeros),
                     wl_with_tensor("bias", bias),
                     wl_text("activation", "relu")};
  same(
      {out}, [&] { return wl_linear(out, x, nibbles, options, nullptr); },
      [&] { linear(out, x, weight, {.bias = bias, .activation = Activation::relu}); });

  std::int64_t size = 0;
  EXPECT_OK(wl_sparse_weight_size(w, &size));
  const Both bytes = noise({size}, u8);
  same(
      {back}, [&] { return wl_prune(back, x, nullptr); }, [&] { prune(back, x); });
  same(
      {bytes}, [&] { return wl_sparsify(bytes, w, nullptr); }, [&] { sparsify(bytes, w); });
  same(
      {out}, [&] { return wl_sparse_linear(out, x, bytes, nullptr); },
      [&] {
        sparse_linear(out, x, {bytes, bf16, 32, 64});
      });
}

TEST_F(CApi, PlainProducts) {
  Both a = noise({4, 4});
  const Both out = noise({4, 4}), experts = noise({2, 4, 4}), sums = noise({2, 4, 4}), ends = integers({2}, {1, 4}),
             order = integers({4}, {2, 0, 3, 1}), z = noise({4, 4, 2}), zz = noise({4, 4, 2});
  same(
      {zz}, [&] { return wl_complex_matmul(zz, z, z, nullptr, nullptr); }, [&] { complex_matmul(zz, z, z); });
  same(
      {out}, [&] { return wl_grouped_linear(out, a, experts, ends, List{wl_with_tensor("scatter", order)}, nullptr); },
      [&] { grouped_linear(out, a, experts, {.ends = ends, .scatter = order}); });
  same(
      {sums}, [&] { return wl_grouped_weight_gradient(sums, out, a, ends, nullptr, nullptr); },
      [&] { grouped_weight_gradient(sums, out, a, {ends}); });
  const std::int64_t by_columns[] = {1, 4};
  a.view.strides = by_columns;
  same(
      {out}, [&] { return wl_matmul(out, a, a, nullptr, nullptr); },
      [&] { matmul(out, a.transpose(0, 1), a.transpose(0, 1)); });
}

TEST_F(CApi, Positions) {
  const Both x = noise({2, 4, 6}), weight = noise({4, 2, 3}), bias = noise({4}), taps = noise({4, 3});
  const auto fresh = [&](const Dims& shape = {2, 4, 6}) { return noise(shape); };
  const std::array<std::int64_t, 1> one{1}, two{2};
  const wl_option padding = wl_integers("sliding.padding", one.data(), 1), groups = wl_integer("groups", 2),
                  window = wl_integers("window", two.data(), 1), training = wl_flag("training", true);
  const ConvOptions options{.sliding = {.padding = {1}}, .groups = 2};
  const Both grad = fresh(), half = fresh({2, 4, 3}), out = fresh(), second = fresh(weight.shape());
  same(
      {out},
      [&] {
        return wl_conv(out, x, weight, List{padding, groups}, nullptr);
      },
      [&] { conv(out, x, weight, options); });
  same(
      {out, second},
      [&] {
        return wl_conv_backward(
            grad, x, weight,
            List{padding, groups, wl_with_tensor("grad.x", out), wl_with_tensor("grad.weight", second)}, nullptr);
      },
      [&] {
        conv_backward({out, second}, grad, x, weight, options);
      });
  same(
      {half}, [&] { return wl_pool(half, x, "max", List{window}, nullptr); },
      [&] { pool(half, x, Pooling::max, {2}); });
  same(
      {out}, [&] { return wl_pool_backward(out, half, x, "average", List{window}, nullptr); },
      [&] { pool_backward(out, half, x, Pooling::average, {2}); });
  same(
      {half}, [&] { return wl_resample(half, x, "linear", nullptr); }, [&] { resample(half, x, Resampling::linear); });
  same(
      {out}, [&] { return wl_resample_backward(out, half, x, "nearest", nullptr); },
      [&] { resample_backward(out, half, x, Resampling::nearest); });
  same(
      {out}, [&] { return wl_causal_conv1d(out, x, taps, List{wl_with_tensor("bias", bias)}, nullptr); },
      [&] { causal_conv1d(out, x, taps, {.bias = bias}); });
  same(
      {out}, [&] { return wl_causal_conv1d_backward(grad, x, taps, List{wl_with_tensor("grad.x", out)}, nullptr); },
      [&] { causal_conv1d_backward({out}, grad, x, taps); });
  const Both state = fresh({2, 4, 2});
  const Array before(f32, state.shape(), state.values());
  same(
      {out}, [&] { return wl_causal_conv1d_update(out, x, taps, List{wl_with_tensor("state", state)}, nullptr); },
      [&] { causal_conv1d(out, x, taps, {.state = before}); });
  EXPECT_EQ(state.values()[1], x.values()[5]);
  same(
      {out}, [&] { return wl_batch_norm(out, x, List{training}, nullptr); },
      [&] { batch_norm(out, x, {.training = true}); });
  same(
      {out},
      [&] {
        return wl_batch_norm_backward(grad, x, List{training, wl_with_tensor("grad.x", out)}, nullptr);
      },
      [&] { batch_norm_backward({out}, grad, x, {.training = true}); });
  const Both scale = fresh({4}), shift = fresh({4});
  same(
      {scale, shift}, [&] { return wl_batch_norm_finalize(scale, shift, bias, bias, 9, nullptr, nullptr); },
      [&] { batch_norm_finalize(scale, shift, bias, bias, 9, {}); });
}

TEST_F(CApi, AGraphIsTheOneThatCppBuilds) {
  Graph want;
  const Expr rows = want.input("x", f32, {dynamic, 8});
  want.output("y", split(linear(rows, rows, {.tf32 = true}), 2, 0)[1] * 0.5);

  wl_graph *graph = nullptr, *backward = nullptr;
  wl_expr *x = nullptr, *half = nullptr, *parts[2] = {};
  const std::int64_t shape[] = {WL_DYNAMIC, 8};
  EXPECT_OK(wl_graph_create(&graph));
  EXPECT_OK(wl_graph_input(graph, "x", WL_F32, 2, shape, &x));
  EXPECT_OK(wl_constant(0.5, WL_TYPE_REAL, &half));
  wl_expr* product = apply("linear", {x, x}, List{wl_flag("tf32", true)});
  EXPECT_TRUE(refuses(wl_apply("exp", std::array{x, x}.data(), 2, nullptr, parts), "there are 2 operands; expected 1"));
  EXPECT_OK(wl_apply_many("split", &product, 1, List{wl_integer("parts", 2), wl_integer("axis", 0)}, parts, 2));
  wl_expr* y = apply("multiply", {parts[1], half});
  EXPECT_OK(wl_graph_output(graph, "y", y));
  for (wl_expr* done : {x, half, product, parts[0], parts[1], y}) wl_expr_destroy(done);
  const char *wrt[] = {"x", nullptr}, *seeded[] = {"y", nullptr};
  EXPECT_OK(wl_graph_backward(graph, wrt, seeded, &backward));
  wl_bytes *key = nullptr, *saved = nullptr;
  EXPECT_OK(wl_graph_key(backward, &key));
  EXPECT_EQ(wl_bytes_data(key), want.backward({"x"}, {"y"}).key());

  wl_graph_plan *made = nullptr, *plan = nullptr;
  const std::int32_t no_targets = 0;
  EXPECT_OK(wl_graph_compile(graph, List{wl_flag("lazy", true)}, &made));
  EXPECT_OK(wl_graph_plan_save(made, &no_targets, 0, 1, &saved));
  EXPECT_OK(wl_graph_plan_load(wl_bytes_data(saved), wl_bytes_size(saved), &plan));
  const char* name = nullptr;
  EXPECT_OK(wl_graph_plan_port(plan, 1, &name, nullptr, nullptr));
  const Both input = noise({6, 8});
  wl_tensor layout;
  EXPECT_OK(wl_graph_plan_output(plan, List{wl_with_tensor("x", input)}, name, &layout));
  const Both out = like(layout);
  same(
      {out},
      [&] {
        return wl_graph_plan_run(plan, List{wl_with_tensor("x", input), wl_with_tensor("y", out)}, nullptr, nullptr);
      },
      [&] {
        want.compile({.lazy = true}).run({{"x", input}, {"y", out}});
      });
  wl_bytes_destroy(key), wl_bytes_destroy(saved), wl_graph_destroy(graph), wl_graph_destroy(backward);
  wl_graph_plan_destroy(made), wl_graph_plan_destroy(plan);
}

TEST_F(CApi, PlansAllocatorsAndNodesOnTheGpu) {
  device = gpu();
  const Both q = noise({1, 9, 1, 24}, bf16), out = noise(q.shape(), bf16), lengths = integers({1}, {7});
  const List options{wl_with_tensor("kv_lengths", lengths)};
  wl_plan *made = nullptr, *plan = nullptr;
  wl_bytes* bytes = nullptr;
  EXPECT_OK(wl_plan_attention(out, q, q, q, List{options.options[0], wl_text("plan", "portable")}, nullptr, &made));
  EXPECT_OK(wl_plan_save(made, &bytes));
  const wl_saved saved{wl_bytes_data(bytes), wl_bytes_size(bytes)};
  EXPECT_OK(wl_plan_attention(out, q, q, q, options, &saved, &plan));
  const Array scratch(u8, {static_cast<std::int64_t>(wl_plan_workspace_size(plan))}, gpu());
  const PlanScope scope("attention", {"portable"});
  same(
      {out},
      [&] {
        return wl_run_attention(plan, out, q, q, q, options, {scratch.data(), wl_plan_workspace_size(plan)}, nullptr);
      },
      [&] { attention(out, q, q, q, {.kv_lengths = lengths}); });
  EXPECT_TRUE(refuses(wl_run_qkv_attention(plan, out, q, 0, nullptr, {}, nullptr), "of another operation"));
  wl_bytes_destroy(bytes), wl_plan_destroy(made), wl_plan_destroy(plan);

  // A node brings its own scratch memory, where a plain call asks the allocator.
  const wl_allocator empty{[](void*, std::size_t, std::int32_t, wl_stream) -> void* { return nullptr; },
                           [](void*, void*, std::int32_t, wl_stream) {}};
  const Both second = noise(q.shape(), bf16);
  std::function<wl_status(wl_stream)> attend = [&](wl_stream stream) {
    return wl_attention(second, q, q, q, options, stream);
  };
  const wl_calls calls = [](void* context, wl_stream stream) {
    return (*static_cast<decltype(attend)*>(context))(stream);
  };
  EXPECT_OK(wl_use_allocator(&empty));
  EXPECT_EQ(wl_with_plan("attention", "portable", nullptr, calls, &attend, nullptr), WL_OUT_OF_MEMORY);
  const ContextScope context(Gpu::of(gpu()));
  const auto graph = create(driver().create_graph, driver().destroy_graph, 0);
  wl_cuda_node* node = nullptr;
  EXPECT_OK(wl_cuda_node_add(graph.get(), nullptr, 0, 0, calls, &attend, &node));
  EXPECT_OK(wl_use_allocator(nullptr));
  const auto executable = create(driver().instantiate_graph, driver().destroy_graph_exec, graph.get(), 0);
  EXPECT_OK(wl_cuda_node_rebind(node, executable.get(), calls, &attend));
  check(driver().launch_graph(executable.get(), nullptr), "launch a graph");
  EXPECT_EQ(second.values(), out.values());
  wl_cuda_node_destroy(node);
}

}  // namespace
}  // namespace warploom::test
