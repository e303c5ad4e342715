"""One model, spread over the ranks in the way that the argument names."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)


def block():
    return nn.Sequential(nn.Linear(1024, 4096, bias=False), nn.GELU(), nn.Linear(4096, 1024, False))


model = nn.Sequential(*(block() for _ in range(4)))
if sys.argv[1] == "ddp":
    model = nn.parallel.DistributedDataParallel(model.to(rank), device_ids=[rank])
elif sys.argv[1] == "fsdp1":
    model = FullyShardedDataParallel(model, device_id=rank)
elif sys.argv[1] == "fsdp2":
    for module in (*model, model):
        fully_shard(module)
else:
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    for module in model:
        parallelize_module(module, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
optimizer = torch.optim.AdamW(model.parameters())
names = [None] * dist.get_world_size()
dist.all_gather_object(names, "rank")
dist.barrier()
for _ in range(100):
    loss = model(torch.randn(64, 1024, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach())
