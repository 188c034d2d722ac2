#pragma once

#include <filesystem>
#include <vector>

namespace warploom {

/// Folders that may hold NVIDIA's libraries, in the order in which they are tried.
std::vector<std::filesystem::path> library_directories();

}  // namespace warploom
