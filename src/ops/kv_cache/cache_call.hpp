// The host's side of every operation on a cache.
#pragma once

#include "ops/kv_cache/arguments.cuh"
#include "ops/rope/new_tokens.hpp"
#include "warploom/kv_cache.hpp"

namespace warploom::cache_ops {

/// What specialises a kernel. A page size of zero stands for plain tensors.
struct CacheTraits {
  int page_size = 0;
  std::uint16_t key_channels = 0, value_channels = 0;
  DType element{};
  CacheFormat format{};
  bool values_in_keys = false;
  bool aligned = false;  ///< Rows are whole, aligned 16-byte chunks.
};

CacheTraits traits_of(const KVCache& cache);
std::string describe(const CacheTraits& traits);
KernelSource& add_cache_config(KernelSource& source, const CacheTraits& traits);

/// A cache as one call uses it.
struct CheckedCache {
  /// With no table, pages are named directly. The error flag is left for the launch to set.
  CheckedCache(const Checker& check, const KVCache& cache, const PageTable* table, int sequences);

  device::CacheArguments arguments;
  int capacity = 0;  ///< Tokens that a row of the table covers.
};

/// Checks new keys and values, whose tokens must be laid out like those of `like`.
device::NewTokens check_new_tokens(const Checker& check, const KVCache& cache, const Tensor& like, const Tensor& k,
                                   const std::optional<Tensor>& v);

KernelSource append_source(const CacheTraits& traits, device::TokenTraits rope);
void launch_append(const Kernel& kernel, const device::AppendArguments& arguments, Device device, cuda::Stream stream);

void append_reference(const CacheTraits& traits, device::TokenTraits rope, const device::AppendArguments& arguments);
void gather_reference(const CacheTraits& traits, const device::GatherArguments& arguments);
void copy_reference(const CacheTraits& traits, const device::CopyArguments& arguments);
/// A row as attention multiplies it: rounded to the cache's type and, in 4 bits, with its outliers still spread.
std::vector<double> stored_row(const CacheTraits& traits, const device::Pool& pool, int channels, int page, int head,
                               int slot);

}  // namespace warploom::cache_ops
