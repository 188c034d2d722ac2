// NCCL for the simulator, with the real header's signatures. Only rank 0 ever comes: a communicator of more ranks never
// finishes starting, and a maximum fails as if a link had broken.
#include <nccl.h>

#include <cstring>

extern "C" int cuMemAlloc_v2(void** address, std::size_t bytes);  // NOLINT(readability-identifier-naming)
extern "C" int cuMemFree_v2(void* address);                       // NOLINT(readability-identifier-naming)

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
struct ncclComm {
  ncclResult_t state;
};

namespace {

ncclResult_t copy(void* to, const void* from, std::size_t count, ncclDataType_t type) {
  std::memmove(to, from, count * (type == ncclUint8 ? 1 : type == ncclBfloat16 || type == ncclFloat16 ? 2 : 4));
  return ncclInProgress;
}

ncclResult_t give(int* place, int value) {
  *place = value;
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) { return give(version, NCCL_VERSION_CODE); }
const char* ncclGetErrorString(ncclResult_t /*result*/) { return "the link broke"; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { return std::strcpy(id->internal, "an id"), ncclSuccess; }
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int /*rank*/, ncclConfig_t* config) {
  if (std::strcmp(id.internal, "an id") != 0 || config->blocking != 0) return ncclInvalidArgument;
  *comm = new ncclComm{size == 1 ? ncclSuccess : ncclInProgress};
  return ncclInProgress;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) { return *state = comm->state, ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return delete comm, ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }
ncclResult_t ncclCommUserRank(ncclComm_t /*comm*/, int* rank) { return give(rank, 0); }
ncclResult_t ncclCommCount(ncclComm_t /*comm*/, int* count) { return give(count, 1); }
ncclResult_t ncclCommCuDevice(ncclComm_t /*comm*/, int* device) { return give(device, 0); }
ncclResult_t ncclMemAlloc(void** memory, std::size_t bytes) { return ncclResult_t(cuMemAlloc_v2(memory, bytes)); }
ncclResult_t ncclMemFree(void* memory) { return ncclResult_t(cuMemFree_v2(memory)); }
ncclResult_t ncclCommRegister(ncclComm_t /*comm*/, void* /*memory*/, std::size_t /*bytes*/, void** /*handle*/) {
  return ncclSuccess;
}
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclInProgress; }
ncclResult_t ncclAllGather(const void* in, void* out, std::size_t count, ncclDataType_t type, ncclComm_t /*comm*/,
                           cudaStream_t /*stream*/) {
  return copy(out, in, count, type);
}
ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t /*stream*/) {
  if (op == ncclMax) comm->state = ncclRemoteError;
  return copy(out, in, count, type);
}
ncclResult_t ncclReduceScatter(const void* in, void* out, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return ncclAllReduce(in, out, count, type, op, comm, stream);
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
