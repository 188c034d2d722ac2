#pragma once

#include <string>
#include <vector>

namespace warploom::cli {

/// The `warploom` command. `arguments` leave out the program's name. Returns the exit status.
int run(const std::vector<std::string>& arguments);

}  // namespace warploom::cli
