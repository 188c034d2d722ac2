#pragma once

#include <filesystem>
#include <string_view>

namespace warploom {

/// Writes a file that only its owner can read, and that others see whole or not at all. Returns whether it worked.
bool publish_file(const std::filesystem::path& path, std::string_view bytes);

/// Refuses what is not a readable file of at most `most_bytes`.
std::string read_file(const std::filesystem::path& path, std::size_t most_bytes);

}  // namespace warploom
