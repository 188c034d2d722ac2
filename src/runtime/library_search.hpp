#pragma once

#include <filesystem>
#include <vector>

namespace warploom {

/// The first of `file_names` that is in a folder where NVIDIA's libraries may be. Empty if none is.
std::filesystem::path find_library(const std::vector<std::string>& file_names);

}  // namespace warploom
