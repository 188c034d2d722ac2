#include "runtime/files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include <fstream>

#include "core/fail.hpp"

namespace warploom {

bool publish_file(const std::filesystem::path& path, std::string_view bytes) {
  std::string temporary = path.string() + ".XXXXXX";
  const int file = mkostemp(temporary.data(), O_CLOEXEC);
  if (file < 0) return false;
  const bool written = write(file, bytes.data(), bytes.size()) == std::ssize(bytes);
  if (close(file) == 0 && written && std::rename(temporary.c_str(), path.c_str()) == 0) return true;
  unlink(temporary.c_str());
  return false;
}

std::string read_file(const std::filesystem::path& path, std::size_t most_bytes) {
  std::error_code failed;
  const std::uintmax_t size = std::filesystem::file_size(path, failed);
  if (failed) reject("{} is not a file that can be read ({})", path.string(), failed.message());
  if (size > most_bytes) reject("{} has more than {} bytes", path.string(), most_bytes);
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes)))
    reject("{} is not a file that can be read", path.string());
  return bytes;
}

}  // namespace warploom
