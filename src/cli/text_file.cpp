#include <iconv.h>

#include <fstream>

#include "cli/model.hpp"
#include "core/fail.hpp"

namespace warploom::cli {

std::string read_text_file(const std::filesystem::path& path) {
  constexpr std::size_t kMostBytes = 16 << 20;
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) reject("{} is not a file that can be read", path.string());
  std::string bytes(kMostBytes + 1, '\0');
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  if (bytes.size() > kMostBytes) reject("{} has more than {} bytes", path.string(), kMostBytes);
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff"))
    return bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0);

  // Windows PowerShell saves UTF-16.
  std::string text(2 * bytes.size(), '\0');
  char *in = bytes.data(), *out = text.data();
  std::size_t in_left = bytes.size(), out_left = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  const bool converted = iconv(converter, &in, &in_left, &out, &out_left) != static_cast<std::size_t>(-1);
  iconv_close(converter);
  if (!converted) reject("{} starts as UTF-16 but is not", path.string());
  return text.substr(0, text.size() - out_left);
}

}  // namespace warploom::cli
