"""The bytes that a run will add to the disk."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from transformers import TrainingArguments

from hf_optim.scoring._checkpoints import Checkpoint
from hf_optim.trainers.fit.shapes import Shape, stored_itemsize


@dataclass(frozen=True)
class Files:
    """`count` copies of `size` bytes, of which `least` are sure to come. They replace the `present` bytes.

    Attributes:
        is_temporary: They are deleted before the next stage's are written.
    """

    title: str
    folder: Path
    size: float
    count: int = 1
    least: int = 1
    present: float = 0
    is_temporary: bool = False

    def added(self, surely: bool) -> float:
        return max(self.size * (self.least if surely else self.count) - self.present, 0)

    def keeping(self, count: int) -> Self:
        """With at most so many checkpoints. Other files stay as they are."""
        if self.title != "checkpoints":
            return self
        return replace(self, count=min(self.count, count), least=min(self.least, count))


def checkpoints(args: TrainingArguments, weights: float, state: float, rows: int | None) -> Files:
    """`rows` is None where their number is not known yet."""
    folder, batch = Path(args.output_dir), args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    per_epoch = max(math.ceil((rows or 0) / batch), 1)
    steps = args.max_steps if args.max_steps > 0 else math.ceil(per_epoch * args.num_train_epochs)
    if args.save_strategy == "steps":
        count = math.ceil(
            steps / (args.save_steps if args.save_steps >= 1 else math.ceil(steps * args.save_steps) or 1)
        )
    elif args.save_strategy == "epoch":
        count = math.ceil(steps / per_epoch) if rows or args.max_steps <= 0 else 1
    else:
        count = int(args.save_strategy == "best")
    if args.save_total_limit:  # the oldest goes only once the newest is whole
        count = min(count, args.save_total_limit + 1)
    may_stop_early = args.metric_for_best_model is not None
    return Files(
        "checkpoints",
        folder,
        weights + (0 if args.save_only_model else state),
        count,
        min(count, 1) if may_stop_early else count,
        size_of(folder.glob("checkpoint-*/**/*")),
    )


def downloads(checkpoint: Checkpoint, shape: Shape) -> Iterator[Files]:
    """What is still missing of a model on the Hub. For an adapter, that is its base."""
    checkpoint = checkpoint.base or checkpoint
    if not checkpoint.is_local:
        is_packed = getattr(checkpoint.config, "quantization_config", None)
        size = shape.numel * (0.5 if is_packed else stored_itemsize(checkpoint.config))
        present = size_of(checkpoint.weight_files())
        if present < 0.9 * size:  # a file's size is never quite that of the shapes
            yield Files(f"the download of {checkpoint.name}", checkpoint.folder, size, present=present)


def size_of(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        with suppress(OSError):
            total += file.stat().st_size
    return total
