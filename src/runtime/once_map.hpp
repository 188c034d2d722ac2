#pragma once

#include <map>
#include <mutex>
#include <optional>

namespace warploom {

/// Values that are slow to make and never dropped. Making one blocks only the threads that want the same key.
/// If making it throws, the next caller tries again.
template <class Key, class Value>
class OnceMap {
 public:
  template <class Make>
  const Value& get(const Key& key, const Make& make) {
    std::unique_lock map_lock(mutex_);
    Slot& slot = slots_[key];
    map_lock.unlock();
    const std::lock_guard slot_lock(slot.mutex);
    if (!slot.value) slot.value.emplace(make());
    return *slot.value;
  }

 private:
  struct Slot {
    std::mutex mutex;
    std::optional<Value> value;
  };

  std::mutex mutex_;
  std::map<Key, Slot> slots_;
};

}  // namespace warploom
