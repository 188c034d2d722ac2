// Arguments that take several places in a call's tuple; see _kv_cache.py and _rope.py.
#pragma once

#include "call.hpp"
#include "warploom/kv_cache.hpp"
#include "warploom/rope.hpp"

namespace warploom::python {

/// A cache's storage and layout, or its two pools.
class CacheArgument {
 public:
  explicit CacheArgument(Call& call) : CacheArgument(call, call.tensor("the cache")) {}
  CacheArgument(Call& call, const Tensor& first);

  /// Only once the call is known to need no dispatcher.
  KVCache view(bool writes) const;

 private:
  const Call& call_;
  Tensor first_;
  bool read_only_;
  std::optional<Tensor> values_;
  CacheSpec spec_;
};

PageTable read_page_table(Call& call);
std::optional<Rope> read_rope(Call& call);

}  // namespace warploom::python
