/* From C: causal attention, then a fused graph that is saved, loaded and run.
 *
 *     cc from_c.c $(pkg-config --cflags --libs warploom) -lm
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <warploom/warploom.h>

enum { kTokens = 64, kHeads = 2, kChannels = 32, kCount = kTokens * kHeads * kChannels };

static void check(wl_status status) {
  if (status == WL_OK) return;
  fprintf(stderr, "%s\n", wl_last_error());
  exit(1);
}

/* y = gelu(gain * x), for any number of tokens. */
static wl_bytes* saved_graph(void) {
  wl_graph* graph;
  wl_expr *x, *gain, *scaled, *y;
  wl_bytes* bytes;
  check(wl_graph_create(&graph));
  check(wl_graph_input(graph, "x", WL_BF16, 4, (const int64_t[]){1, WL_DYNAMIC, kHeads, kChannels}, &x));
  check(wl_graph_scalar(graph, "gain", WL_TYPE_REAL, &gain));
  check(wl_apply("multiply", WL_OPERANDS(gain, x), NULL, &scaled));
  check(wl_apply("gelu", WL_OPERANDS(scaled), NULL, &y));
  check(wl_graph_output(graph, "y", y));
  check(wl_graph_save(graph, &bytes));
  wl_expr_destroy(x), wl_expr_destroy(gain), wl_expr_destroy(scaled), wl_expr_destroy(y);
  wl_graph_destroy(graph);
  return bytes;
}

int main(void) {
  static double values[kCount];
  int32_t gpus;
  check(wl_gpu_count(&gpus));
  const wl_tensor like = {
      .dtype = WL_BF16, .device = gpus > 0 ? 0 : WL_CPU, .rank = 4, .shape = {1, kTokens, kHeads, kChannels}};
  for (int i = 0; i < kCount; ++i) values[i] = cos(i);
  wl_array *input, *attended, *result;
  check(wl_array_create(&like, values, &input));
  check(wl_array_create(&like, NULL, &attended));
  check(wl_array_create(&like, NULL, &result));
  const wl_tensor *x = wl_array_tensor(input), *out = wl_array_tensor(attended), *y = wl_array_tensor(result);

  check(wl_attention(out, x, x, x, WL_OPTIONS(wl_flag("causal", true), wl_integer("window.left", 15)), NULL));

  wl_bytes* bytes = saved_graph();
  wl_graph_plan* plan;
  check(wl_graph_plan_load(wl_bytes_data(bytes), wl_bytes_size(bytes), &plan));
  check(wl_graph_plan_run(plan, WL_OPTIONS(wl_with_tensor("x", out), wl_real("gain", 2), wl_with_tensor("y", y)), NULL,
                          NULL));
  check(wl_array_read(result, values));

  /* The first token sees only itself, and its first value is cos(0). */
  const double expected = 1 + erf(sqrt(2));
  printf("Warploom %s gives %.3f; gelu(2) is %.3f\n", wl_version(), values[0], expected);
  wl_graph_plan_destroy(plan);
  wl_bytes_destroy(bytes);
  wl_array_destroy(input), wl_array_destroy(attended), wl_array_destroy(result);
  return fabs(values[0] - expected) < 0.01 ? 0 : 1;
}
