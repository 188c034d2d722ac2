#include "c_api/boundary.hpp"

using namespace warploom;
using namespace warploom::c_api;

// NOLINTBEGIN(readability-identifier-naming)
struct wl_array {
  Array array;
  wl_tensor view = layout_of(array.dtype(), array.shape(), array.device(), array.data());
};
struct wl_cuda_node {
  CudaGraphNode node;
};
// NOLINTEND(readability-identifier-naming)

const char* wl_version(void) { return version().data(); }

wl_status wl_gpu_count(int32_t* count) {
  return guarded([&] { WL_AT(count) = gpu_count(); });
}

wl_status wl_add_library_directory(const char* directory) {
  return guarded([&] { add_library_directory(WL_STRING(directory)); });
}

wl_status wl_synchronize(int32_t device, wl_stream stream) {
  return guarded([&] { synchronize(Device{device}, stream); });
}

wl_status wl_take_index_error(int32_t device, bool* happened) {
  return guarded([&] {
    bool& result = WL_AT(happened);
    result = take_index_error(Device{device});
  });
}

wl_status wl_target_gpu(int32_t architecture, int32_t multiprocessors, int32_t* device) {
  return guarded([&] {
    GpuInfo info = typical_gpu(architecture);
    if (multiprocessors != 0) info.multiprocessors = multiprocessors;
    WL_AT(device) = target_gpu(info).gpu_index;
  });
}

wl_status wl_compile_bundle(const char* path, wl_calls calls, void* context) {
  return guarded([&] { compile_bundle(WL_STRING(path), {}, [&] { call_back(calls, context, {}); }); });
}

wl_status wl_load_bundle(const char* path) {
  return guarded([&] { load_bundle(WL_STRING(path)); });
}

wl_status wl_forbid_compiling(bool forbidden) {
  return guarded([&] { forbid_compiling(forbidden); });
}

wl_status wl_tune(wl_calls calls, void* context, wl_stream stream) {
  return guarded([&] { tune([&] { call_back(calls, context, stream_from(stream)); }); });
}

wl_status wl_use_tuning_store(const char* path) {
  return guarded([&] { use_tuning_store(WL_STRING(path)); });
}

wl_status wl_with_plan(const char* family, const char* plan, const wl_option* limits, wl_calls calls, void* context,
                       wl_stream stream) {
  return guarded([&] {
    Given given("wl_with_plan", limits);
    const PlanScope scope(family == nullptr ? "" : family,
                          given.limits(PlanOptions::parse(plan == nullptr ? "" : plan)));
    given.finish();
    call_back(calls, context, stream_from(stream));
  });
}

wl_status wl_array_create(const wl_tensor* like, const double* values, wl_array** array) {
  return guarded([&] {
    const Tensor own = WL_VIEW(like);
    WL_GIVE(array, values == nullptr
                       ? Array(own.dtype(), own.shape(), own.device())
                       : Array(own.dtype(), own.shape(), std::span(values, own.element_count()), own.device()));
  });
}

const wl_tensor* wl_array_tensor(const wl_array* array) { return array == nullptr ? nullptr : &array->view; }

wl_status wl_array_read(const wl_array* array, double* values) {
  return guarded([&] { std::ranges::copy(WL_AT(array).array.values(), &WL_AT(values)); });
}

void wl_array_destroy(wl_array* array) { delete array; }

wl_status wl_cuda_node_add(struct CUgraph_st* graph, struct CUgraphNode_st* const* dependencies, size_t count,
                           int32_t device, wl_calls calls, void* context, wl_cuda_node** node) {
  return guarded([&] {
    const std::span after(count == 0 ? nullptr : &WL_AT(dependencies), count);
    WL_GIVE(node, {graph, after, Device{device}, [&](Stream stream) { call_back(calls, context, stream); }});
  });
}

struct CUgraphNode_st* wl_cuda_node_handle(const wl_cuda_node* node) {
  return node == nullptr ? nullptr : node->node.handle();
}

wl_status wl_cuda_node_rebind(wl_cuda_node* node, struct CUgraphExec_st* executable, wl_calls calls, void* context) {
  return guarded(
      [&] { WL_AT(node).node.rebind(executable, [&](Stream stream) { call_back(calls, context, stream); }); });
}

void wl_cuda_node_destroy(wl_cuda_node* node) { delete node; }
