/* Expressions, rules and graphs. Each handle is destroyed by itself, in any order. */
#ifndef WARPLOOM_C_GRAPH_H
#define WARPLOOM_C_GRAPH_H

#include "warploom/c/base.h"

typedef int32_t wl_type;
enum { WL_TYPE_BOOLEAN, WL_TYPE_INTEGER, WL_TYPE_REAL };
enum { WL_DYNAMIC = -1 };

WL_API wl_status wl_constant(double value, wl_type type, wl_expr** expr);
WL_API wl_status wl_variable(const char* name, wl_type type, wl_expr** expr);
/* Calls the function over expressions of that name, such as "gelu", "add" or "linear". Its expressions are `operands`,
 * with NULL for one that is left out, and its other parameters are options. */
WL_API wl_status wl_apply(const char* function, wl_expr* const* operands, size_t count, const wl_option* options,
                          wl_expr** result);
/* For "split", and for "quantize", whose seven results are in the order of Quantized. One that does not exist is NULL.
 */
WL_API wl_status wl_apply_many(const char* function, wl_expr* const* operands, size_t count, const wl_option* options,
                               wl_expr** results, size_t result_count);
/* Gives the two arguments for a list of expressions. */
#define WL_OPERANDS(...) ((wl_expr* const[]){__VA_ARGS__}), sizeof((wl_expr* const[]){__VA_ARGS__}) / sizeof(wl_expr*)
/* Its type and shape, with no address. */
WL_API wl_status wl_expr_layout(const wl_expr* expr, wl_tensor* layout);
WL_API void wl_expr_destroy(wl_expr* expr);

/* A rule is a formula over the real variable "score" and the integers "batch", "head", "query" and "key". One that
 * gives a boolean is a mask_mod, and any other a score_mod. */
WL_API wl_status wl_lookup(const wl_tensor* table, wl_expr* const* indices, size_t count, wl_expr** expr);
WL_API wl_status wl_rule_create(const wl_expr* formula, wl_rule** rule);
WL_API wl_status wl_rule_rebind(wl_rule* rule, const wl_tensor* tensors, size_t count);
WL_API void wl_rule_destroy(wl_rule* rule);

typedef struct wl_graph wl_graph;
WL_API wl_status wl_graph_create(wl_graph** graph);
WL_API wl_status wl_graph_input(wl_graph* graph, const char* name, wl_dtype dtype, int32_t rank, const int64_t* shape,
                                wl_expr** expr);
WL_API wl_status wl_graph_scalar(wl_graph* graph, const char* name, wl_type type, wl_expr** expr);
WL_API wl_status wl_graph_output(wl_graph* graph, const char* name, const wl_expr* value);
/* Lists of names end with NULL. The gradients' names start with "grad_". */
WL_API wl_status wl_graph_for_training(const wl_graph* graph, const char* const* wrt, wl_graph** training);
WL_API wl_status wl_graph_backward(const wl_graph* graph, const char* const* wrt, const char* const* seeded,
                                   wl_graph** backward);
WL_API wl_status wl_graph_key(const wl_graph* graph, wl_bytes** key);
WL_API wl_status wl_graph_save(const wl_graph* graph, wl_bytes** bytes);
WL_API wl_status wl_graph_load(const void* data, size_t bytes, wl_graph** graph);
WL_API void wl_graph_destroy(wl_graph* graph);

/* Bindings are lists of options: a tensor or a number for each input and output. */
typedef struct wl_graph_plan wl_graph_plan;
WL_API wl_status wl_graph_compile(const wl_graph* graph, const wl_option* options, wl_graph_plan** plan);
/* The ports are the inputs and then the outputs. Any of the results may be NULL. A name lasts as long as the plan. */
WL_API wl_status wl_graph_plan_ports(const wl_graph_plan* plan, size_t* inputs, size_t* outputs);
WL_API wl_status wl_graph_plan_port(const wl_graph_plan* plan, size_t number, const char** name, bool* is_scalar,
                                    wl_tensor* layout);
/* The type and shape of an output, for these inputs. */
WL_API wl_status wl_graph_plan_output(const wl_graph_plan* plan, const wl_option* inputs, const char* name,
                                      wl_tensor* layout);
WL_API wl_status wl_graph_plan_workspace_size(const wl_graph_plan* plan, const wl_option* bindings, size_t* bytes);
/* With no `workspace`, scratch memory comes from the allocator. */
WL_API wl_status wl_graph_plan_run(const wl_graph_plan* plan, const wl_option* bindings, const wl_workspace* workspace,
                                   wl_stream stream);
WL_API wl_status wl_graph_plan_explain(const wl_graph_plan* plan, wl_bytes** text);
/* NULL `targets` are this machine's GPUs. */
WL_API wl_status wl_graph_plan_save(const wl_graph_plan* plan, const int32_t* targets, size_t count, int64_t largest,
                                    wl_bytes** bytes);
WL_API wl_status wl_graph_plan_load(const void* data, size_t bytes, wl_graph_plan** plan);
WL_API void wl_graph_plan_destroy(wl_graph_plan* plan);

#endif
