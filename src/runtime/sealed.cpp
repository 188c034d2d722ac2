#include "runtime/sealed.hpp"

#include <cstdint>
#include <cstring>

#include "core/fail.hpp"
#include "runtime/hash.hpp"

namespace warploom {
namespace {

using Length = std::uint32_t;
constexpr std::size_t kChecksumBytes = 32, kMostParts = 1 << 20;

std::string checksum(std::string_view key, std::string_view body) {
  return hash_hex(std::string(key) + hash_hex(body));
}

std::string first_line_of(std::string_view kind) { return fmt::format("warploom {} 1\n", kind); }

}  // namespace

std::string seal_as(std::string_view kind, std::span<const std::string_view> parts) {
  std::string bytes = seal(first_line_of(kind), "", parts);
  if (bytes.size() > kMostSealedBytes)
    reject("the {} would have {} bytes; the limit is {}", kind, bytes.size(), kMostSealedBytes);
  return bytes;
}

std::vector<std::string_view> unseal_as(std::string_view kind, std::string_view bytes, std::string_view subject) {
  const std::string first_line = first_line_of(kind);
  if (!bytes.starts_with(fmt::format("warploom {} ", kind))) reject("{} is not a saved {}", subject, kind);
  if (bytes.size() > kMostSealedBytes) reject("{} has more than {} bytes", subject, kMostSealedBytes);
  if (bytes.size() >= first_line.size() && !bytes.starts_with(first_line))
    reject("{} is a {} in a newer format, or damaged; this release reads format 1", subject, kind);
  const auto parts = unseal(first_line, "", bytes);
  if (!parts) reject("{} is damaged or cut short", subject);
  return *parts;
}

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
