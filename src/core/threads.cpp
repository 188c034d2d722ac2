#include "core/threads.hpp"

#include <omp.h>
#include <pthread.h>

namespace warploom {
namespace {

bool is_forked = false;
[[maybe_unused]] const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { is_forked = true; });

}  // namespace

int loop_threads() { return is_forked ? 1 : omp_get_max_threads(); }

}  // namespace warploom
