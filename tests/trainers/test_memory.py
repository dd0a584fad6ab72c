import random
import weakref

import torch
from datasets import Dataset
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trl import DPOConfig, DPOTrainer

from tests import tiny
from tests.trainers.conftest import builder


class PeakBytes(TorchDispatchMode):
    """The most bytes alive at once in tensors that were created inside the block."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(output):
            if type(tensor) is torch.Tensor:
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return output


def peak(function, *args):
    with PeakBytes() as meter:
        function(*args)
    return meter.peak


def long_prompts(count):
    row = {**tiny.pairs(1)[0], "prompt": tiny.sentence(random.Random(0), 60, 60)}
    return Dataset.from_list([{**row, "prompt": f"{index:03} {row['prompt']}"} for index in range(count)])


def test_a_step_needs_less_memory_than_trls(any_trainer, tmp_path):
    folder = tiny.save(tmp_path / "m", "llama", tiny.tokenizer())
    options = {"model": folder, "train_dataset": long_prompts(4), "precompute_ref_log_probs": True}
    trainers = any_trainer(**options), builder(DPOTrainer, DPOConfig, tmp_path)(**options)
    ours, trls = (peak(lambda t=trainer: tiny.first_batch_loss(t).backward()) for trainer in trainers)
    assert ours < 0.75 * trls


def test_evaluation_memory_does_not_grow_with_the_data(any_trainer):
    trainer = any_trainer(eval_dataset={"few": long_prompts(8), "many": long_prompts(64)}, per_device_eval_batch_size=2)
    assert peak(trainer.evaluate, "many") < 1.05 * peak(trainer.evaluate, "few")
