#pragma once

#include "warploom/communicator.hpp"

namespace warploom::dist {

struct NcclPlace {
  std::string id;
  int rank, size;
  Device device;
};

std::string new_nccl_id();
/// Collective: this rank's place in `comm`, with a new id that all its ranks share.
NcclPlace place_in(ncclComm* comm, double timeout_seconds);
std::shared_ptr<Transport> nccl_transport(const NcclPlace& place, const CommunicatorOptions& options);

}  // namespace warploom::dist
