/* The C API's types, errors, options and system calls. Each function means what its C++ namesake does. */
#ifndef WARPLOOM_C_BASE_H
#define WARPLOOM_C_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define WL_API extern "C" __attribute__((visibility("default")))
#else
#define WL_API extern
#endif

typedef enum wl_status {
  WL_OK,
  WL_INVALID_ARGUMENT, /* The call is wrong. Nothing was written. */
  WL_UNAVAILABLE,      /* The driver, a GPU or NVRTC is missing. */
  WL_OUT_OF_MEMORY,
  WL_COMPILATION_FAILED,
  WL_DRIVER_FAILED,
  WL_INTERNAL_ERROR
} wl_status;

/* Why this thread's latest failed call failed. The text lasts until its next failure. */
WL_API const char* wl_last_error(void);

typedef int32_t wl_dtype;
enum { WL_BOOL, WL_U8, WL_I8, WL_I32, WL_I64, WL_E8M0, WL_E4M3, WL_E5M2, WL_F16, WL_BF16, WL_F32, WL_F64 };
enum { WL_CPU = -1, WL_MAX_RANK = 8 };

/* A view of the caller's memory. */
typedef struct wl_tensor {
  void* data;
  wl_dtype dtype;
  int32_t device; /* A GPU's number, or WL_CPU. */
  int32_t rank;
  int64_t shape[WL_MAX_RANK];
  const int64_t* strides; /* In elements. NULL is row-major. */
} wl_tensor;

typedef struct CUstream_st* wl_stream; /* A cudaStream_t. NULL is CUDA's legacy default stream. */

typedef struct wl_workspace {
  void* data;
  size_t bytes;
} wl_workspace;

typedef struct wl_expr wl_expr;
typedef struct wl_rule wl_rule;

/* Bytes or text that Warploom has made. A zero follows them. */
typedef struct wl_bytes wl_bytes;
WL_API const char* wl_bytes_data(const wl_bytes* bytes);
WL_API size_t wl_bytes_size(const wl_bytes* bytes);
/* Every destroy function takes NULL. */
WL_API void wl_bytes_destroy(wl_bytes* bytes);

/* An option has the name of its field in the C++ options, with dots for the fields of fields, as in "window.left".
 * An enumeration's value is text, such as "top_left" or "bfloat16". A list of options ends with one that has no name,
 * and NULL is an empty list. */
enum { WL_FLAG, WL_INTEGER, WL_REAL, WL_TEXT, WL_INTEGERS, WL_TENSOR, WL_EXPR, WL_RULE };
typedef struct wl_option {
  const char* name;
  int32_t kind;
  int64_t integer; /* Also a flag, and the length of a list. */
  double real;
  const void* pointer; /* If NULL for a tensor, an expression or a rule, the option is left out. */
} wl_option;

/* clang-format off */
#define WL_OPTIONS(...) ((const wl_option[]){__VA_ARGS__, {NULL, 0, 0, 0, NULL}})
#define WL_OPTION_(...) { const wl_option option = {__VA_ARGS__}; return option; }
static inline wl_option wl_flag(const char* name, bool value) WL_OPTION_(name, WL_FLAG, value, 0, NULL)
static inline wl_option wl_integer(const char* name, int64_t value) WL_OPTION_(name, WL_INTEGER, value, 0, NULL)
static inline wl_option wl_real(const char* name, double value) WL_OPTION_(name, WL_REAL, 0, value, NULL)
static inline wl_option wl_text(const char* name, const char* value) WL_OPTION_(name, WL_TEXT, 0, 0, value)
static inline wl_option wl_integers(const char* name, const int64_t* values, int64_t count)
    WL_OPTION_(name, WL_INTEGERS, count, 0, values)
static inline wl_option wl_with_tensor(const char* name, const wl_tensor* value) WL_OPTION_(name, WL_TENSOR, 0, 0, value)
static inline wl_option wl_with_expr(const char* name, const wl_expr* value) WL_OPTION_(name, WL_EXPR, 0, 0, value)
static inline wl_option wl_with_rule(const char* name, const wl_rule* value) WL_OPTION_(name, WL_RULE, 0, 0, value)
#undef WL_OPTION_
    /* clang-format on */

    /* Work that a function does on the caller's behalf. Any status but WL_OK is passed back. */
    typedef wl_status (*wl_calls)(void* context, wl_stream stream);

/* Gives this thread's eager calls their scratch memory, in stream order. NULL restores Warploom's own pool. */
typedef struct wl_allocator {
  void* (*allocate)(void* context, size_t bytes, int32_t device, wl_stream stream);
  void (*release)(void* context, void* memory, int32_t device, wl_stream stream);
  void* context;
} wl_allocator;
WL_API wl_status wl_use_allocator(const wl_allocator* allocator);

WL_API const char* wl_version(void);
WL_API wl_status wl_gpu_count(int32_t* count);
WL_API wl_status wl_add_library_directory(const char* directory);
WL_API wl_status wl_synchronize(int32_t device, wl_stream stream);
WL_API wl_status wl_take_index_error(int32_t device, bool* happened);

/* Zero multiprocessors is the usual number. */
WL_API wl_status wl_target_gpu(int32_t architecture, int32_t multiprocessors, int32_t* device);
WL_API wl_status wl_compile_bundle(const char* path, wl_calls calls, void* context);
WL_API wl_status wl_load_bundle(const char* path);
WL_API wl_status wl_forbid_compiling(bool forbidden);

/* Runs `calls`, and tunes each GPU operation as it comes. */
WL_API wl_status wl_tune(wl_calls calls, void* context, wl_stream stream);
WL_API wl_status wl_use_tuning_store(const char* path);
/* Runs `calls` with a family's plan fixed, as in "matmul" and "hopper:rows=128". Either may be NULL. The options are
 * the limits of PlanOptions. */
WL_API wl_status wl_with_plan(const char* family, const char* plan, const wl_option* limits, wl_calls calls,
                              void* context, wl_stream stream);

/* Memory of its own, for programs with no allocator. It has the type, shape and device of `like`. `values` may be NULL.
 */
typedef struct wl_array wl_array;
WL_API wl_status wl_array_create(const wl_tensor* like, const double* values, wl_array** array);
WL_API const wl_tensor* wl_array_tensor(const wl_array* array);
/* Waits for the device. */
WL_API wl_status wl_array_read(const wl_array* array, double* values);
WL_API void wl_array_destroy(wl_array* array);

/* See cuda_graph.hpp. The graph types are CUDA's. */
struct CUgraph_st;
struct CUgraphNode_st;
struct CUgraphExec_st;
typedef struct wl_cuda_node wl_cuda_node;
WL_API wl_status wl_cuda_node_add(struct CUgraph_st* graph, struct CUgraphNode_st* const* dependencies, size_t count,
                                  int32_t device, wl_calls calls, void* context, wl_cuda_node** node);
WL_API struct CUgraphNode_st* wl_cuda_node_handle(const wl_cuda_node* node);
WL_API wl_status wl_cuda_node_rebind(wl_cuda_node* node, struct CUgraphExec_st* executable, wl_calls calls,
                                     void* context);
WL_API void wl_cuda_node_destroy(wl_cuda_node* node);

#endif
