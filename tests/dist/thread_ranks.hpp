#pragma once

#include "support/support.hpp"
#include "warploom/distributed.hpp"

namespace warploom::test {

/// Runs `work` on a thread for each rank. Their transport poisons a transfer's result until it is waited for, and
/// fails the test if its input changes meanwhile, so a missing wait always shows. Gives each rank's log: "<" for a
/// start, and ">" for a wait.
std::vector<std::string> on_ranks(int size, Device device, const std::function<void(const Communicator&)>& work);

}  // namespace warploom::test
