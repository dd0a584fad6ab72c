"""Run on two ranks. Each rank's decisions and weights go to FOLDER/RANK.pt."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests import tiny
from tests.trainers.test_mat_agent import BANDIT, FIXED, Spoil, trained
from tests.trainers.test_mat_agent_challenger import TRIES, Verdicts


def main(folder):
    rank, found = int(os.environ["RANK"]), {}
    runs = {
        "whole": ({"save_strategy": "steps", "save_steps": 4}, None),
        "resumed": ({}, folder / "out" / "checkpoint-4"),
    }
    for name, (settings, checkpoint) in runs.items():
        spoil = Spoil(8) if rank == 1 else Spoil()  # one rank alone diverges
        trainer = trained(
            folder, settings=BANDIT | {"num_train_epochs": 5, **settings}, resume=checkpoint, callbacks=[spoil]
        )
        found[name] = trainer.decisions, tiny.weights(trainer.model)
    runs = {
        "default": (TRIES | {"save_strategy": "steps", "save_steps": 4}, None, Verdicts(3, 9, 12)),
        "default, resumed": (TRIES, folder / "default" / "out" / "checkpoint-4", Verdicts(3, 9, 12)),
        "rejected": (TRIES, None, Verdicts(3, 9)),
        "fixed": (FIXED, None, Verdicts()),
    }
    for name, (settings, checkpoint, verdicts) in runs.items():
        with verdicts.imposed():
            trainer = trained(folder / name, settings=settings, resume=checkpoint, callbacks=[verdicts])
        found[name] = trainer.decisions, tiny.weights(trainer.model)
    assert trainer.model_wrapped is not trainer.model
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
