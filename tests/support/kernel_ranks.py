"""A kernel fails on rank 1. Rank 2 calls it afterward, and rank 0 never. Each rank writes which backend ran."""

import os
import sys
from pathlib import Path

import torch

from segwright.common.distributed import run_distributed_command
from segwright.models.ops.kernel_selection import Operator, get_kernel_selector

os.environ |= {"SEGWRIGHT_KERNELS": "auto", "TRITON_INTERPRET": "1"}
with run_distributed_command() as accelerator:
    rank = accelerator.process_index

    def launch_kernel(x):
        if rank == 1:
            raise RuntimeError("Failed to find C compiler")
        return 2 * x

    for calling_rank in (1, 2):
        if rank == calling_rank:
            operator = Operator("doubling", launch_kernel, lambda x: x + x)
            assert get_kernel_selector().run_operator(operator, (), torch.ones(1)) == 2
        accelerator.wait_for_everyone()
    Path(sys.argv[1], f"{rank}.txt").write_text(get_kernel_selector().describe_kernels())
