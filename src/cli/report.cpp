#include "cli/report.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "warploom/system.hpp"

namespace warploom::cli {
namespace {

std::string cell(const Report& value) {
  if (value.is_string()) return value;
  if (value.is_null() || (value.is_array() && value.empty())) return "none";
  if (value.is_boolean()) return value ? "yes" : "no";
  if (!value.is_number_float()) return value.dump();
  const double number = value;
  return number >= 10 ? fmt::format("{:.1f}", number) : fmt::format("{:.3g}", number);
}

void print_table(const Report& report, int indent) {
  constexpr int kLabelWidth = 30;
  for (const auto& item : report.items()) {
    std::string label = item.key();
    std::replace(label.begin(), label.end(), '_', ' ');
    if (item.value().is_structured() && !item.value().empty()) {
      fmt::print("{:{}}{}\n", "", indent, label);
      print_table(item.value(), indent + 2);
    } else {
      fmt::print("{:{}}{:{}}{}\n", "", indent, label, kLabelWidth - indent, cell(item.value()));
    }
  }
}

}  // namespace

void print(const Report& report, bool as_json) {
  if (as_json) {
    fmt::print("{}\n", report.dump(2, ' ', false, Report::error_handler_t::replace));
  } else {
    print_table(report, 0);
  }
  std::fflush(stdout);
}

Report system_report() {
  const SystemInfo info = system_info();
  const auto or_null = [](const std::string& text) { return text.empty() ? Report() : Report(text); };
  Report report{{"warploom", info.version}, {"cuda_driver", or_null(info.driver)}};
  if (!info.driver_problem.empty()) report["driver_problem"] = info.driver_problem;
  report["nvrtc"] = or_null(info.nvrtc);
  if (!info.nvrtc_problem.empty()) report["nvrtc_problem"] = info.nvrtc_problem;
  report["kernel_cache"] = or_null(info.cache_directory);
  report["gpus"] = Report::array();
  for (const GpuInfo& gpu : info.gpus) {
    report["gpus"].push_back({{"name", gpu.name},
                              {"architecture", gpu.architecture},
                              {"multiprocessors", gpu.multiprocessors},
                              {"memory_mib", gpu.memory_bytes >> 20},
                              {"l2_mib", gpu.l2_bytes >> 20},
                              {"shared_kib_per_block", gpu.shared_bytes_per_block >> 10}});
  }
  return report;
}

}  // namespace warploom::cli
