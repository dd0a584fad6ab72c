"""Token ids to batches: packed, with every common prefix stored once, or plainly padded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_optim.scoring.rendering import Encoded, common_length


@dataclass(frozen=True)
class Batch:
    """A grid of tokens, and where to read each completion's scores. Indices count through the flattened grid.

    A packed grid is one row, and a padded one has a row for each sequence. Either is a run of spans, each holding the
    tokens that one sequence does not share with an earlier one (or a row's padding). A span's path is its whole
    sequence: the shared tokens, then the span itself.
    """

    input_ids: Tensor  # (rows, width)
    position_ids: Tensor  # (rows, width)
    multiplicity: Tensor  # (rows, width): how many sequences a token stands for; 0 for padding
    paths: Tensor  # the paths of all spans, end to end
    path_lengths: list[int]
    span_lengths: list[int]
    path_places: Tensor  # (rows × width,): where a token stands in `paths`, as part of its own span
    subtree_ends: Tensor  # (rows × width,): the tokens that continue a token follow it in the grid, up to here
    read_at: Tensor  # (scored tokens,): the token that predicts each, completion by completion
    targets: Tensor  # (scored tokens,)
    is_scored: Tensor  # (completions, longest completion): true for a completion's first `num_tokens` places
    largest_id: int
    is_packed: bool
    examples: Sequence[Encoded]  # for a model that needs another layout

    def to(self, device: torch.device, **kwargs: Any) -> Self:
        return self._with_tensors(lambda tensor: tensor.to(device, **kwargs))

    def pin_memory(self) -> Self:
        return self._with_tensors(Tensor.pin_memory)

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(item) for name, item in vars(self).items() if isinstance(item, Tensor)}
        return replace(self, **changed)

    @property
    def num_tokens(self) -> int:
        """The tokens of all sequences, each with its own copy of the prompt."""
        return sum(len(prompt) + len(ids) for prompt, completions in self.examples for ids in completions)


def spread(values: Tensor, mask: Tensor) -> Tensor:
    """The last dimension of `values` at the true places of `mask`, and zeros elsewhere.

    `masked_scatter` does the same, but its backward pass waits for the device.
    """
    order = mask.flatten().cumsum(0) * mask.flatten()
    return pad(values, (1, 0)).index_select(-1, order).unflatten(-1, mask.shape)


class _Window(NamedTuple):
    """A sequence to run: the tokens `inputs[read]` predict `targets`."""

    inputs: list[int]
    read: slice
    targets: list[int]


@dataclass(frozen=True)
class Packer:
    """Lays examples out on a grid.

    Attributes:
        packs: All sequences share one row; otherwise each gets a padded row.
        context: The most tokens that the model reads at once.
        keep_last: Feed each sequence's last token too. It predicts nothing, but expert routers count it.
    """

    packs: bool
    context: int | None = None
    pad_to_multiple_of: int | None = None
    keep_last: bool = False

    def __call__(self, examples: Sequence[Encoded]) -> Batch:
        sequences = [(prompt, ids) for prompt, completions in examples for ids in completions]
        windows = [window for prompt, ids in sequences for window in self._windows(prompt, ids)]
        members = [range(len(windows))] if self.packs else [[index] for index in range(len(windows))]
        rows = [_share_prefixes(windows, row) for row in members]
        # At least 2, since Transformers rearranges the heads of a lone query.
        width = _round_up(max(2, *(len(tokens) for tokens, _ in rows)), self.pad_to_multiple_of)

        grid, spans, path_of = [], [], {}
        for number, (tokens, row_paths) in enumerate(rows):
            grid.append(tokens + [0] * (width - len(tokens)))
            end = 0
            for index, local_path in row_paths.items():
                path_of[index] = torch.tensor(local_path) + number * width
                if local_path[-1] >= end:
                    spans.append((path_of[index], local_path[-1] + 1 - end))
                    end = local_path[-1] + 1
            if end < width:
                spans.append((torch.arange(end, width) + number * width, width - end))

        input_ids = torch.tensor(grid)
        visited = torch.cat(list(path_of.values()))
        positions = torch.cat([torch.arange(len(path)) for path in path_of.values()])
        num_tokens = torch.tensor([len(ids) for _, ids in sequences])
        subtree_ends, path_places, stop = input_ids.new_empty(input_ids.numel()), [], 0
        for path, length in spans:
            subtree_ends[path], stop = path[-1] + 1, stop + len(path)
            path_places.append(torch.arange(stop - length, stop))
        return Batch(
            input_ids=input_ids,
            position_ids=torch.zeros_like(input_ids).put_(visited, positions),
            multiplicity=visited.bincount(minlength=input_ids.numel()).view_as(input_ids),
            paths=torch.cat([path for path, _ in spans]),
            path_lengths=[len(path) for path, _ in spans],
            span_lengths=[length for _, length in spans],
            path_places=torch.cat(path_places),
            subtree_ends=subtree_ends,
            read_at=torch.cat([path_of[index][window.read] for index, window in enumerate(windows)]),
            targets=torch.tensor([token for window in windows for token in window.targets]),
            is_scored=torch.arange(int(num_tokens.max())) < num_tokens[:, None],
            largest_id=max(max(window.inputs + window.targets) for window in windows),
            is_packed=self.packs,
            examples=examples,
        )

    def _windows(self, prompt: list[int], completion: list[int]) -> Iterator[_Window]:
        """Cover a completion with sequences that fit the context, scoring each token once.

        The prompt is truncated first, from its start, down to half the context; then the window slides by halves.
        """
        ids, start = prompt + completion, len(prompt)
        context = self.context or len(ids)
        while start < len(ids):
            end = min(len(ids), start + context - min(start, max(context // 2, 1)))
            first = max(end - context, 0)
            inputs = ids[first : end if self.keep_last else end - 1]
            yield _Window(inputs, slice(start - first - 1, end - first - 1), ids[start:end])
            start = end


def _round_up(length: int, multiple: int | None) -> int:
    return -(-length // multiple) * multiple if multiple else length


def _share_prefixes(windows: list[_Window], members: Sequence[int]) -> tuple[list[int], dict[int, list[int]]]:
    """The tokens of a row that holds each prefix once, and each member's path through it."""
    tokens: list[int] = []
    paths: dict[int, list[int]] = {}
    previous: list[int] = []
    path: list[int] = []
    # In sorted order, a sequence shares its longest prefix with the one before it.
    for index in sorted(members, key=lambda index: windows[index].inputs):
        inputs = windows[index].inputs
        shared = common_length(previous, inputs)
        path = [*path[:shared], *range(len(tokens), len(tokens) + len(inputs) - shared)]
        tokens += inputs[shared:]
        paths[index], previous = path, inputs
    return tokens, paths
