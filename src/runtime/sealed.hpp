// The form of files that hold code: a first line, a checksum, and parts that each start with their length.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace warploom {

/// The checksum covers `key` too, which is not stored.
std::string seal(std::string_view first_line, std::string_view key, std::span<const std::string_view> parts);

/// Views into `bytes`, or nothing if those are damaged.
std::optional<std::vector<std::string_view>> unseal(std::string_view first_line, std::string_view key,
                                                    std::string_view bytes);

}  // namespace warploom
