#include "runtime/record.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "core/fail.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/files.hpp"

namespace warploom {
namespace {

constexpr int kFormat = 1;

KernelRequest read_line(const std::string& line) {
  using Event = nlohmann::json::parse_event_t;
  const auto only_flat = [](int depth, Event event, const nlohmann::json& /*value*/) {
    if (depth > 0 && (event == Event::array_start || event == Event::object_start)) reject("it has a nested value");
    return true;
  };
  const auto fields = nlohmann::json::parse(line, only_flat);
  if (fields.at("format") != kFormat)
    reject("its format is {}; this release reads {}", fields.at("format").dump(), kFormat);
  if (fields.at("templates") != templates_hash()) reject("another build of Warploom wrote it; record the run again");
  KernelRequest request{fields.at("kernel"), fields.at("source"), fields.at("architecture")};
  if (request.stem.empty() ||
      request.stem.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos)
    reject("its kernel's name is not one of Warploom's");
  return request;
}

}  // namespace

void add_to_record(const KernelRequest& request) {
  const std::string path = environment("WARPLOOM_RECORD");
  if (path.empty()) return;
  const std::string line = nlohmann::ordered_json{{"format", kFormat},
                                                  {"kernel", request.stem},
                                                  {"architecture", request.architecture},
                                                  {"templates", templates_hash()},
                                                  {"source", request.text}}
                               .dump() +
                           "\n";
  // One write at the end cannot interleave with another process's.
  const int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  const bool written = file >= 0 && write(file, line.data(), line.size()) == std::ssize(line);
  if (file >= 0) close(file);
  if (!written) reject("WARPLOOM_RECORD is '{}', which cannot be written", path);
}

std::vector<KernelRequest> read_record(const std::filesystem::path& path) {
  std::vector<KernelRequest> requests;
  std::istringstream lines(read_file(path, std::size_t{256} << 20));
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    try {
      requests.push_back(read_line(line));
    } catch (const std::exception& error) {
      reject("line {} of {} is not the record of a kernel: {:.200}", number, path.string(), error.what());
    }
  }
  return requests;
}

}  // namespace warploom
