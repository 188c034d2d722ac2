#include "runtime/sealed.hpp"

#include <cstdint>
#include <cstring>

#include "runtime/hash.hpp"

namespace warploom {
namespace {

using Length = std::uint32_t;
constexpr std::size_t kChecksumBytes = 32, kMostParts = 1 << 20;

std::string checksum(std::string_view key, std::string_view body) {
  return hash_hex(std::string(key) + hash_hex(body));
}

}  // namespace

std::string seal(std::string_view first_line, std::string_view key, std::span<const std::string_view> parts) {
  std::string body;
  for (const std::string_view part : parts) {
    const auto length = static_cast<Length>(part.size());
    body.append(reinterpret_cast<const char*>(&length), sizeof length).append(part);
  }
  return std::string(first_line) + checksum(key, body) + body;
}

std::optional<std::vector<std::string_view>> unseal(std::string_view first_line, std::string_view key,
                                                    std::string_view bytes) {
  if (!bytes.starts_with(first_line) || bytes.size() < first_line.size() + kChecksumBytes) return std::nullopt;
  std::string_view body = bytes.substr(first_line.size() + kChecksumBytes);
  if (bytes.substr(first_line.size(), kChecksumBytes) != checksum(key, body)) return std::nullopt;
  std::vector<std::string_view> parts;
  for (Length length = 0; !body.empty(); body.remove_prefix(sizeof length + length)) {
    if (body.size() < sizeof length || parts.size() == kMostParts) return std::nullopt;
    std::memcpy(&length, body.data(), sizeof length);
    if (length > body.size() - sizeof length) return std::nullopt;
    parts.push_back(body.substr(sizeof length, length));
  }
  return parts;
}

}  // namespace warploom
