#pragma once

#include <span>

namespace warploom {

struct EmbeddedSource {
  const char* path;  ///< As kernels include it, relative to src/.
  const char* text;
};

/// Every .cuh file. cmake/embed_sources.cmake generates the definition.
std::span<const EmbeddedSource> embedded_sources();

}  // namespace warploom
