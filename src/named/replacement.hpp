#pragma once

#include "named/recipes.hpp"
#include "runtime/gpu.hpp"
#include "runtime/scratch.hpp"
#include "warploom/array.hpp"

namespace warploom::named {

/// Room for the next value of a tensor that a call both reads and changes. The tensor may be absent.
class Replacement {
 public:
  Replacement(const std::optional<Tensor>& tensor, Stream stream) : tensor_(tensor), stream_(stream) {
    if (!tensor) return;
    const Device device = tensor->device();
    if (!device.is_gpu()) {
      next_ = on_cpu_ = Array(tensor->dtype(), tensor->shape());
      return;
    }
    scope_.emplace(Gpu::of(device));
    scratch_.emplace(tensor->element_count() * size_of(tensor->dtype()), device, stream);
    next_.emplace(scratch_->data(), tensor->dtype(), tensor->shape(), device);
  }

  const std::optional<Tensor>& next() const { return next_; }
  void commit() const {
    if (tensor_) Call({.operation = "copy"}).in("matrix", next_).out("out", tensor_).run(stream_);
  }

 private:
  std::optional<Tensor> tensor_, next_;
  Stream stream_;
  Array on_cpu_;
  std::optional<ContextScope> scope_;
  std::optional<Scratch> scratch_;
};

}  // namespace warploom::named
