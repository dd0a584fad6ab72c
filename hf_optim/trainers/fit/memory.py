"""The bytes that a process holds at the peak of a job, by part. Arithmetic on a model's `Shape`, and nothing else."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from hf_optim.trainers.fit.shapes import Shape, Weight

Parts = dict[str, float]

# The parts that follow from the weights' shapes alone. The others depend on kernels and on an architecture's details.
EXACT_PARTS = ("weights", "gradients", "optimizer state", "other weights", "key-value cache")
# Bytes of state for each float32 weight. The first pattern in an optimizer's name counts, and an unknown one has none.
_STATE_BYTES = {
    # These keep next to nothing, or page it out.
    **dict.fromkeys(("paged", "galore", "apollo", "adafactor", "anyprecision"), 0),
    **{"4bit": 1, "lion_8bit": 1, "rmsprop_bnb_8bit": 1, "8bit": 2, "lion": 4, "rmsprop": 4, "adagrad": 4},
    **{"ademamix": 12, "adam": 8, "msam": 8, "sadl": 8, "alto": 12, "exploration": 12},
}
# How many moments of the projection's size each of SARA's rules keeps, where that is not one.
_SARA_MOMENTS = {"adam": 2, "adam_8bit": 2}
# The head works on tiles of the logits, of at most so many tokens and vocabulary entries.
_TILE = 4096, 32768
# On a CPU, ours keeps up to so many logits for the backward pass.
_KEPT_LOGITS = 2**26


class Bounds(NamedTuple):
    """A count that is not known yet: what it will surely reach, and what it probably will."""

    least: int
    likely: int

    def scaled(self, factor: float) -> "Bounds":
        return Bounds(round(self.least * factor), round(self.likely * factor))


@dataclass(frozen=True)
class Optimizer:
    """`name` is one of ours or a value of `optim`. The default, "adamw", keeps its moments in the weights' dtype."""

    name: str = "adamw"
    options: Mapping[str, Any] = field(default_factory=dict)

    def state(self, weight: Weight) -> float:
        if self.name == "adamw":
            return 2 * weight.size
        if self.name == "sara":
            return self._sara_state(weight)
        state = weight.numel * next((size for pattern, size in _STATE_BYTES.items() if pattern in self.name), 0)
        if weight.itemsize == 2 and self.name == "msam":
            return state + 2 * weight.numel  # the unperturbed values
        if weight.itemsize == 2 and self.has_masters:
            return state + 4 * weight.numel
        return state

    def _sara_state(self, weight: Weight) -> float:
        if len(weight.shape) < 2:
            return 8 * weight.numel
        rank, inner = self.options.get("rank", 128), self.options.get("inner", "muon")
        itemsize = {"float32": 4, "bfloat16": 2, "int8": 1}.get(self.options.get("state_dtype", ""), weight.itemsize)
        if rank is None or weight.block is None:
            return 2 * itemsize * weight.numel
        short, long = sorted(weight.shape[-2:])
        moments = _SARA_MOMENTS.get(inner, 1) * (1 if inner == "adam_8bit" else itemsize) * long
        return weight.numel // (short * long) * min(rank, short) * (max(2, itemsize) * short + moments)

    @property
    def has_masters(self) -> bool:
        """Whether it steps half-precision weights on float32 copies, as it cannot round stochastically."""
        return self.name not in ("adamw", "sara", "msam", "sadl", "alto", "exploration_adaptor", "unknown")

    @property
    def keeps_gradients(self) -> bool:
        return not (self.options.get("per_layer") or "layerwise" in self.name or "lomo" in self.name)


@dataclass(frozen=True)
class Training:
    """One of `ranks` processes that train a model.

    Attributes:
        tokens: Of the longest micro-batch.
        back_end: "ddp" (also for one process), "fsdp" or "zero".
        mixed: Whether it computes in half precision, whatever the weights' dtype.
        accumulates: Whether a pass may find the gradients of an earlier one.
        offloaded: The parts that are kept off the device, and where: "cpu" or "nvme".
        resident: Bytes of a reference that stays on the device, as it does for a stream.
        head: "kernel" on an accelerator. On a CPU, "tiles" for our head and "chunks" for TRL's.
        is_spread: Whether a device map may spread the layers over all of a host's devices.
        is_converted: Whether the weights load in another dtype than they are stored in.
    """

    name: str
    shape: Shape
    tokens: Bounds
    batch_size: int = 1
    optimizer: Optimizer = Optimizer()
    ranks: int = 1
    back_end: str = "ddp"
    zero_stage: int = 0
    longest_row: int = 0
    mixed: bool = False
    checkpointing: bool = False
    accumulates: bool = False
    offloaded: Mapping[str, str] = field(default_factory=dict)
    resident: float = 0
    head: str = "kernel"
    is_spread: bool = False
    is_converted: bool = False

    @property
    def title(self) -> str:
        return f"Training {self.name}"

    def memory(self, tokens: int) -> Parts:
        parts = {name: size for name, size in self._state().items() if name not in self.offloaded}
        activations, buffers = max(self._peaks(tokens), key=sum)
        passing = {"activations": activations, "buffers": buffers + self._communication()}
        return {**parts, **passing, "other weights": self.resident}

    @property
    def checkpoint_size(self) -> tuple[float, float]:
        """The weights that a checkpoint holds, and the optimizer's state."""
        saved = self.shape.trained if self.shape.has_adapter else self.shape.weights
        return sum(weight.numel * self._weight_bytes(weight) for weight in saved), self._optimizer_state()

    def host_memory(self, processes: int) -> Parts:
        """Of a host whose `processes` each have an accelerator."""
        parts = {name: size * processes for name, size in self._state().items() if self.offloaded.get(name) == "cpu"}
        if self._splits_weights:
            # One process gathers what is saved. Under FSDP2 it has also loaded the model for all.
            loaded = self.shape.size * (self.back_end == "fsdp" and self.is_converted)
            parts["weights"] = max(parts.get("weights", 0), self.checkpoint_size[0], loaded)
        elif self.ranks > 1 and self.is_converted and not self.shape.is_quantised:
            # Each process converts a copy before it moves that to its device. Unconverted weights stay mapped files.
            parts["loading"] = processes * self.shape.size
        return parts

    def remedies(self) -> Iterator[tuple[str, Self]]:
        """Changes that save memory, those that alter the result least first."""
        shape, is_plain = self.shape, self.back_end == "ddp"
        if not self.checkpointing:
            yield "set `activation_checkpointing: true`", replace(self, checkpointing=True)
        if self.batch_size > 1:
            least, likely = self.tokens.scaled(1 / self.batch_size)
            yield (
                f"set `per_device_train_batch_size: 1` with {self.batch_size} times the `gradient_accumulation_steps`",
                replace(self, batch_size=1, tokens=Bounds(least, max(likely, self.longest_row)), accumulates=True),
            )
        can_shard = not shape.is_quantised and self.optimizer.name != "sadl" and self.optimizer.keeps_gradients
        if self.ranks > 1 and can_shard and not self._splits_weights:
            sharded = replace(self, back_end="fsdp", zero_stage=0, offloaded={})
            yield "shard the model with FSDP2 (`--config_file recipes/accelerate_configs/fsdp2.yaml`)", sharded
        if shape.itemsize > 2:
            yield "load the model with `dtype: bfloat16`", replace(self, shape=shape.in_dtype(2), is_converted=False)
        if not shape.has_adapter:
            adapted = replace(self, shape=shape.with_lora(16))
            yield "train a LoRA adapter (`use_peft`, or `peft_config` in Python)", adapted
        elif is_plain and not shape.is_quantised:
            yield "quantise the frozen weights with `load_in_4bit`", replace(self, shape=shape.quantised(4))

    def _weight_bytes(self, weight: Weight) -> float:
        """DeepSpeed casts the model, and keeps float32 copies with the optimizer's state."""
        return min(weight.itemsize, self._compute_bytes) if self.back_end == "zero" else weight.itemsize

    @property
    def _splits_weights(self) -> bool:
        return self.back_end == "fsdp" or self.zero_stage == 3

    @property
    def _compute_bytes(self) -> float:
        return 2 if self.mixed else self.shape.itemsize

    def _optimizer_state(self) -> float:
        if self.back_end != "zero":
            return sum(map(self.optimizer.state, self.shape.trained))
        return sum(self.optimizer.state(w._replace(itemsize=4)) + 4 * self.mixed * w.numel for w in self.shape.trained)

    def _state(self) -> Parts:
        shape = self.shape
        gradients = [weight.numel * self._weight_bytes(weight) for weight in shape.trained]
        parts = {
            "optimizer state": self._optimizer_state(),
            "gradients": sum(gradients) if self.optimizer.keeps_gradients else max(gradients, default=0),
            "weights": sum(weight.numel * self._weight_bytes(weight) for weight in shape.weights),
        }
        # ZeRO's stages split one more part each, in this order.
        split = list(parts)[: 3 if self.back_end == "fsdp" else self.zero_stage]
        return {name: size / (self.ranks if name in split else 1) for name, size in reversed(parts.items())}

    def _communication(self) -> float:
        """The copies of weights and gradients that pass between the ranks."""
        shape, compute = self.shape, self._compute_bytes
        if self._splits_weights:
            outer = [weight for weight in shape.weights if weight.block is None]
            block = max(shape.blocks, key=_numel, default=[])
            # A block runs while the next is gathered. Gradients are whole until they are reduced, in float32.
            gathered = _numel(outer) + 2 * _numel(block)
            return compute * gathered + (compute + 4) * _numel([weight for weight in block if weight.is_trained])
        if self.back_end != "ddp" or self.ranks == 1:
            return 0
        if self.optimizer.name != "sadl":
            return self._state()["gradients"]  # DDP's buckets
        if self.optimizer.options.get("exchange", "weights") != "weights":
            return 0
        # The unsent change and the consensus. Above two ranks, each also keeps the error of its share of the mean.
        share = 4 / self.ranks * (self.ranks > 2)
        return sum(weight.numel * (4 + weight.itemsize + share) for weight in shape.trained)

    def _peaks(self, tokens: int) -> Iterator[tuple[float, float]]:
        """The activations and the temporary copies at each moment of a step that may be its peak."""
        shape, compute = self.shape, self._compute_bytes
        stream = shape.itemsize if self.back_end == "ddp" else compute
        blocks, embeddings = shape.blocks, [weight for weight in shape.trained if weight.block is None]
        if not embeddings:  # the backward pass ends at the first block that has something to learn
            blocks = blocks[next((n for n, block in enumerate(blocks) if any(w.is_trained for w in block)), 0) :]
        kept = [tokens * _kept_by_block(shape, block, compute, stream) for block in blocks] or [0]
        stored = len(kept) * tokens * shape.width * stream if self.checkpointing else sum(kept)
        if "activations" in self.offloaded:
            stored = 0
        elif not self.accumulates:  # the gradients appear only as the backward pass frees the activations
            stored = max(stored - self._state()["gradients"], 0)
        # Autocast holds its copy of a trained weight until the forward pass ends. The graph holds any that it needs.
        wide = [w for block in blocks for w in block if w.kind != "other" and self._weight_bytes(w) > compute]
        wide = wide if self.back_end == "ddp" else []
        cached = compute * _numel([w for w in wide if w.is_trained or not self.checkpointing])
        in_graph = cached / max(len(blocks), 1) if self.checkpointing else cached
        # The head's gradient is built whole and in float32, before it is added to the one that is kept.
        head = max((weight.numel for weight in embeddings), default=0)
        # It waits for that of the embeddings, if the two are one weight or are reduced together.
        waits = self._splits_weights or getattr(shape.config, "tie_word_embeddings", False)
        waiting = head * stream * bool(waits)
        at_head = stored + tokens * shape.width * 12 + _head_bytes(shape, tokens, compute, self.head)
        yield at_head, cached
        yield at_head, in_graph + head * (4 if stream == 4 else 6)
        yield stored + max(kept) * self.checkpointing + tokens * _backward_bytes(shape, compute), in_graph + waiting
        yield 0, head * stream + waiting + 4 * _numel(embeddings) * self._splits_weights
        if self.optimizer.has_masters and self.back_end == "ddp":  # whose gradients are float32 during the update
            yield 0, sum(weight.size for weight in shape.trained if weight.itemsize == 2)


@dataclass(frozen=True)
class Inference:
    """A frozen model that scores, samples or judges.

    Attributes:
        tokens: Of one pass or, if it `samples`, of all the sequences under way.
        batch_option: The option that sets `batch_size`.
        shards: Over how many ranks its weights are split.
        resident: Bytes of a policy that was handed over on the device, and stays there meanwhile.
    """

    title: str
    shape: Shape
    tokens: Bounds
    batch_option: str = ""
    batch_size: int | None = None
    samples: bool = False
    shards: int = 1
    can_quantise: bool = True
    resident: float = 0

    def memory(self, tokens: int) -> Parts:
        shape, parts = self.shape, {"weights": self.shape.size / self.shards, "other weights": self.resident}
        if self.samples:
            sequences = self.batch_size or 1
            parts["key-value cache"] = sequences * _cache_bytes(shape, tokens // sequences)
            tokens = self.tokens.least // sequences  # prompts are read about one at a time
        parts["activations"] = tokens * _forward_bytes(shape)
        if self.samples:
            parts["buffers"] = parts["key-value cache"] / 4  # the cache grows by a quarter at a time
        elif self.shards > 1:
            outer = sum(weight.size for weight in shape.weights if weight.block is None)
            parts["buffers"] = outer + 2 * max((sum(w.size for w in block) for block in shape.blocks), default=0)
        return parts

    def remedies(self) -> Iterator[tuple[str, Self]]:
        size = (self.batch_size or 1) // 2
        while self.batch_size and size:
            smaller = replace(self, batch_size=size, tokens=self.tokens.scaled(size / self.batch_size))
            yield f"set `{self.batch_option}: {size}`", smaller
            size //= 2
        if self.can_quantise and not self.shape.is_quantised:
            words = "load it in 4 bits (`load_in_4bit` in its `model_init_kwargs`, or `source_bits: 4` for all sources)"
            yield words, replace(self, shape=self.shape.quantised(4), shards=1)


def _numel(weights: list[Weight]) -> int:
    return sum(weight.numel for weight in weights)


def _widths(shape: Shape, block: list[Weight]) -> tuple[int, int]:
    """The numbers that a block's layers put out for one token, and the width of its MLP."""
    linear = [weight.shape for weight in block if weight.kind == "linear"]
    outputs, inner = sum(rows for rows, _ in linear), max((columns for _, columns in linear), default=0)
    # Architectures stack their experts in either orientation, but one side is always the model's width.
    sides = [sum(weight.shape[1:]) - shape.width for weight in block if weight.kind == "experts"]
    if sides:
        active = getattr(shape.config, "num_experts_per_tok", None) or 1
        outputs, inner = outputs + active * (max(sides) + 2 * shape.width), max(inner, active * min(sides))
    return outputs, inner


def _kept_by_block(shape: Shape, block: list[Weight], compute: float, stream: float) -> float:
    """The bytes that a block keeps of one token for the backward pass."""
    width, (outputs, inner) = shape.width, _widths(shape, block)
    # Any gradient needs queries, keys, values, attention's output, the MLP's gates, and two norms' inputs in float32.
    kept = compute * (outputs - width + inner) + 2 * 4 * width
    # A trained layer keeps its input too. Layers share an input, unless each casts a copy of it.
    shared = inner + 2 * width
    if inputs := sum(w.shape[1] for w in block if w.kind == "linear" and w.is_trained):
        return kept + 2 * stream * width + compute * (max(inputs - width, shared) if stream > compute else shared)
    inputs = sum(w.shape[1] for w in block if w.kind == "adapter" and len(w.shape) == 2 and w.shape[0] < w.shape[1])
    return kept + compute * (min(inputs, shared) if compute == 4 else inputs)


def _inner_width(shape: Shape) -> int:
    return max((_widths(shape, block)[1] for block in shape.blocks), default=0)


def _forward_bytes(shape: Shape) -> float:
    """For each token, what a block holds at once in a pass without gradients."""
    return shape.itemsize * (3 * _inner_width(shape) + 4 * shape.width)


def _backward_bytes(shape: Shape, compute: float) -> float:
    """For each token, the gradients that are under way in a block."""
    return compute * 2 * _inner_width(shape) + 4 * shape.width


def _head_bytes(shape: Shape, tokens: int, compute: float, head: str) -> float:
    vocabulary = getattr(shape.config, "vocab_size", 0)
    if head == "tiles":
        return 4 * min(tokens * vocabulary, _KEPT_LOGITS)
    # What the kernel does in place takes about four float32 copies of a tile in torch's own operations.
    return min(tokens, _TILE[0]) * min(vocabulary, _TILE[1]) * (compute + 16 * (head == "chunks"))


def _cache_bytes(shape: Shape, length: int) -> float:
    """The keys and values of one sequence. A sliding layer keeps its window, and a recurrent one next to nothing."""
    config = shape.config
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):
        return 0
    head_size = getattr(config, "head_dim", None) or shape.width // heads
    key_heads = getattr(config, "num_key_value_heads", 0) or heads
    width = getattr(config, "kv_lora_rank", None) or 2 * key_heads * head_size
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None) or length
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(shape.blocks)
    kinds = kinds[: len(kinds) - (getattr(config, "num_kv_shared_layers", None) or 0)]
    windowed = kinds.count("sliding_attention") + kinds.count("chunked_attention")
    return shape.itemsize * width * (kinds.count("full_attention") * length + windowed * min(length, window))
