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

inline constexpr std::size_t kMostSealedBytes = std::size_t{1} << 30;

/// A file of users', such as a "bundle", in that kind's format 1.
std::string seal_as(std::string_view kind, std::span<const std::string_view> parts);
/// Says what is wrong with `subject`, if anything is.
std::vector<std::string_view> unseal_as(std::string_view kind, std::string_view bytes, std::string_view subject);

}  // namespace warploom
