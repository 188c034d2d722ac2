#pragma once

#include <functional>
#include <memory>

#include "runtime/driver.hpp"

namespace warploom {

/// A stream, event or graph of the driver's.
template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cuda::Result (*)(Handle)>;

template <class Handle, class... Parameters>
Owned<Handle> create(cuda::Result (*make)(Handle*, Parameters...), cuda::Result (*destroy)(Handle),
                     std::type_identity_t<Parameters>... arguments) {
  Handle handle = nullptr;
  check(make(&handle, arguments...), "create a stream, an event or a graph");
  return {handle, destroy};
}

/// What `work` queues on a new stream of the current context.
Owned<cuda::Graph> capture(const std::function<void(cuda::Stream)>& work);

/// Times work on a stream by the GPU's clock.
class GpuTimer {
 public:
  template <class Work>
  double microseconds(cuda::Stream stream, const Work& work) const {
    check(driver().record_event(start_.get(), stream), "record an event");
    work();
    check(driver().record_event(stop_.get(), stream), "record an event");
    check(driver().synchronize_stream(stream), "finish the timed work");
    float milliseconds = 0;
    check(driver().elapsed_milliseconds(&milliseconds, start_.get(), stop_.get()), "read a timer");
    return milliseconds * 1e3;
  }

 private:
  Owned<cuda::Event> start_ = create(driver().create_event, driver().destroy_event, 0),
                     stop_ = create(driver().create_event, driver().destroy_event, 0);
};

}  // namespace warploom
