#pragma once

#include <string>
#include <string_view>

namespace warploom {

/// A 128-bit hash, as 32 hexadecimal digits. It guards against accidents, not against forgery.
std::string hash_hex(std::string_view bytes);

}  // namespace warploom
