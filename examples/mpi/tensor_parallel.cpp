// An MLP that is split between GPUs, on the program's own NCCL communicator: mpirun -n 2 tensor_parallel
#include <cuda_runtime.h>
#include <mpi.h>
#include <nccl.h>

#include <cstdio>
#include <warploom/warploom.hpp>

namespace wl = warploom;

namespace {

/// With these constants, every element of the result is the mean of 1 to the number of ranks.
bool run(ncclComm_t comm, wl::Device device) {
  const wl::Communicator ranks(comm);
  const std::int64_t tokens = 256, width = 512, hidden = 1024, count = ranks.size();
  const auto filled = [&](std::int64_t rows, std::int64_t columns, double value) {
    return wl::Array(wl::bf16, {rows, columns}, std::vector<double>(rows * columns, value), device);
  };
  const wl::Array x = filled(tokens, width, 1), up = filled(hidden, width, 1.0 / width),
                  down = filled(width, hidden, (ranks.rank() + 1.0) / static_cast<double>(hidden * count)),
                  middle = filled(tokens * count, hidden, 0), out = filled(tokens, width, 0);
  wl::all_gather_linear(ranks, middle, x, up, {.activation = wl::Activation::relu});
  wl::linear_reduce_scatter(ranks, out, middle, down);
  ranks.synchronize();
  const double got = out.values().back(), want = static_cast<double>(count + 1) / 2;
  std::printf("rank %d: %g, and %g is right\n", ranks.rank(), got, want);
  return std::abs(got - want) < want / 64;
}

}  // namespace

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  int rank = 0, size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const wl::Device device = wl::gpu(rank % std::max(wl::gpu_count(), 1));
  ncclUniqueId id{};
  if (rank == 0) ncclGetUniqueId(&id);
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclComm_t comm = nullptr;
  if (cudaSetDevice(device.gpu_index) != cudaSuccess || ncclCommInitRank(&comm, size, id, rank) != ncclSuccess) {
    std::fprintf(stderr, "NCCL did not start; each rank needs a GPU of its own\n");
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  const bool is_right = run(comm, device);
  ncclCommDestroy(comm);
  MPI_Finalize();
  return is_right ? 0 : 1;
}
