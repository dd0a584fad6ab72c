"""Run on two ranks. Each one's weights go to FOLDER/RANK.pt."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.trainers import test_constrained, test_kl_limit

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    weights = [module.on_ranks(folder, 2) for module in (test_constrained, test_kl_limit)]
    torch.save(weights, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
