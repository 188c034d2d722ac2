// The record of a run: a line of JSON for each kernel that it used.
#pragma once

#include <filesystem>

#include "runtime/kernel_request.hpp"

namespace warploom {

/// Appends to the file that WARPLOOM_RECORD names, if it names one. Processes may share it.
void add_to_record(const KernelRequest& request);

std::vector<KernelRequest> read_record(const std::filesystem::path& path);

}  // namespace warploom
