#pragma once

#include "warploom/stream.hpp"

namespace warploom {

/// An eager call's workspace, from the stream's allocator. The GPU's context must be current.
class Scratch {
 public:
  Scratch(std::size_t bytes, Device device, Stream stream);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  void* data() const { return data_; }

 private:
  void* data_ = nullptr;
  Device device_;
  Stream stream_;
};

}  // namespace warploom
