"""The prior-fitted network: a transformer from observed cells to a distribution over the score of any other."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

Memory = list[tuple[Tensor, Tensor]]


def _standardise(values: Tensor) -> Tensor:
    return (values - 0.5) * math.sqrt(12)


class _Block(nn.Module):
    def __init__(self, hidden_size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_norm = nn.LayerNorm(hidden_size), nn.LayerNorm(hidden_size)
        self.query, self.key_value = nn.Linear(hidden_size, hidden_size), nn.Linear(hidden_size, 2 * hidden_size)
        self.attention_out = nn.Linear(hidden_size, hidden_size)
        self.feed_in, self.feed_out = nn.Linear(hidden_size, 2 * hidden_size), nn.Linear(2 * hidden_size, hidden_size)
        for parameter in (*self.attention_out.parameters(), *self.feed_out.parameters()):
            nn.init.zeros_(parameter)

    def remember(self, context: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.key_value(self.attention_norm(context)).chunk(2, -1)
        return self._split(keys), self._split(values)

    def forward(self, tokens: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        attended = scaled_dot_product_attention(self._split(self.query(self.attention_norm(tokens))), keys, values)
        tokens = tokens + self.attention_out(attended[0].transpose(0, 1).flatten(1))
        return tokens + self.feed_out(nn.functional.gelu(self.feed_in(self.feed_norm(tokens))))

    def _split(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(1, (self.heads, -1)).transpose(0, 1)[None]


class CurveNetwork(nn.Module):
    """A cell is a row of its hyperparameters followed by t/T. Queries see the context, and never each other."""

    borders: Tensor

    def __init__(self, dimensions: int, hidden_size: int, layers: int, heads: int, bins: int) -> None:
        super().__init__()
        self.sizes = {
            "dimensions": dimensions,
            "hidden_size": hidden_size,
            "layers": layers,
            "heads": heads,
            "bins": bins,
        }
        self.cell, self.score = nn.Linear(dimensions + 1, hidden_size), nn.Linear(1, hidden_size)
        self.unknown_start = nn.Parameter(torch.zeros(1, hidden_size))
        self.blocks = nn.ModuleList(_Block(hidden_size, heads) for _ in range(layers))
        self.head = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 2 * hidden_size),
            nn.GELU(),
            nn.Linear(2 * hidden_size, bins),
        )
        self.register_buffer("borders", torch.linspace(0, 1, bins + 1))

    def encode(self, cells: Tensor, scores: Tensor, initial_score: float | None) -> Memory:
        """Each layer's keys and values for this context."""
        start: Tensor = self.unknown_start
        if initial_score is not None:
            start = self.score(_standardise(scores.new_tensor([[initial_score]])))
        context = torch.cat([start, self.cell(_standardise(cells)) + self.score(_standardise(scores[:, None]))])
        memory: Memory = []
        for block in self.blocks:
            memory.append(block.remember(context))  # type: ignore[operator]
            if len(memory) < len(self.blocks):
                context = block(context, *memory[-1])
        return memory

    def forward(self, cells: Tensor, memory: Memory) -> Tensor:
        """[queries, bins] logits."""
        tokens = self.cell(_standardise(cells))
        for block, (keys, values) in zip(self.blocks, memory, strict=True):
            tokens = block(tokens, keys, values)
        return self.head(tokens)

    def loss(self, cells: Tensor, scores: Tensor, known: int, initial_score: float | None) -> Tensor:
        """The cross-entropy of the true bins of all cells but the first `known`, given those."""
        logits = self(cells[known:], self.encode(cells[:known], scores[:known], initial_score))
        return nn.functional.cross_entropy(logits, torch.bucketize(scores[known:], self.borders[1:-1]))
