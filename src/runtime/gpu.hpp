#pragma once

#include "runtime/cuda_api.hpp"
#include "warploom/system.hpp"

namespace warploom {

/// One GPU's primary context, and what Warploom keeps in it. Made on first use; lives as long as the process.
class Gpu {
 public:
  static const Gpu& of(Device device);

  const GpuInfo& info() const { return info_; }
  bool is_target() const { return context_ == nullptr; }
  cuda::Context context() const { return context_; }
  cuda::MemoryPool scratch_pool() const { return scratch_pool_; }

 private:
  explicit Gpu(Device device);
  explicit Gpu(GpuInfo target) : info_(std::move(target)) {}

  GpuInfo info_;
  cuda::Context context_ = nullptr;
  cuda::MemoryPool scratch_pool_ = nullptr;
  int* error_flag_ = nullptr;

  friend int* index_error_flag(Device device);
  friend Device target_gpu(const GpuInfo& info);
};

/// The word that operations on `device` set when they meet a bad index. Host and device share the address.
int* index_error_flag(Device device);

/// Makes a GPU's context current for a scope. A target has none.
class ContextScope {
 public:
  explicit ContextScope(const Gpu& gpu);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  cuda::Context previous_ = nullptr;
  bool switched_ = false;
};

/// Lets one-time set-up, which queues no work, happen while a stream is being captured.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope();
  ~RelaxedCaptureScope();
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;

 private:
  int mode_ = cuda::kCaptureRelaxed;
};

}  // namespace warploom
