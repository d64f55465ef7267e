"""Two processes add up a number over NCCL, on the first GPU."""

import torch
import torch.distributed as dist

dist.init_process_group("nccl")
dist.all_reduce(count := torch.ones(1, device="cuda"))
assert count.item() == 2
dist.destroy_process_group()
