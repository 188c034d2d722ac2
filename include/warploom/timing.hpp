#pragma once

#include <functional>

#include "warploom/export.hpp"
#include "warploom/stream.hpp"

namespace warploom {

/// Microseconds per call of `call(index, stream)` for `index` below `calls`, as the median of several rounds.
/// On a GPU the calls are replayed as one CUDA graph, so host time is left out. To time cold caches, let `index`
/// choose among inputs that together exceed L2.
WARPLOOM_API double time_calls(Device device, int calls, const std::function<void(int, Stream)>& call);

}  // namespace warploom
