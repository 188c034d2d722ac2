"""Trains an MLP that is split between ranks: torchrun --nproc-per-node 2 examples/tensor_parallel.py"""

import os

import torch
import torch.distributed as dist

from warploom.distributed import ColumnParallelLinear, Communicator, RowParallelLinear

dist.init_process_group("gloo")  # It only introduces the ranks; on GPUs, NCCL moves the data.
if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
ranks = Communicator()

torch.manual_seed(0)  # Every rank draws the same whole layers, and keeps its part.
model = torch.nn.Sequential(
    ColumnParallelLinear(ranks, torch.nn.Linear(32, 128), sequence_parallel=True),
    torch.nn.GELU(),
    RowParallelLinear(ranks, torch.nn.Linear(128, 32), sequence_parallel=True),
).to(ranks.device)
tokens = torch.randn(64 * ranks.size, 32).chunk(ranks.size)[ranks.rank].to(ranks.device)

optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for step in range(20):
    optimizer.zero_grad()
    loss = (model(tokens) - tokens).square().mean() / ranks.size
    loss.backward()
    optimizer.step()
    total = ranks.all_reduce(loss.detach()).item()
    if ranks.rank == 0:
        print(f"step {step}: loss {total:.4f}")
ranks.synchronize()
dist.destroy_process_group()
