#pragma once

namespace warploom {

/// For the `num_threads` of each OpenMP loop. After a fork it is one: the child would wait for ever for threads that
/// it has not inherited.
int loop_threads();

}  // namespace warploom
