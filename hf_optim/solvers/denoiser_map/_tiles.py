"""A function on images of one size, applied to images of any size."""

import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from hf_optim.solvers._run import progress_bar


def in_tiles(
    function: Callable[[Tensor], Tensor],
    images: Tensor,
    size: tuple[int, int],
    overlap: float,
    batch_size: int,
    progress: bool,
) -> Tensor:
    """Blend the results on overlapping tiles. An image that is smaller than a tile is mirrored to fill it."""
    height, width = images.shape[-2:]
    rows, columns = range(max(height, size[0])), range(max(width, size[1]))
    padded = mirrored(images.reshape(-1, *images.shape[-3:]), rows, columns)
    places = [
        (image, slice(None), slice(top, top + size[0]), slice(left, left + size[1]))
        for image, top, left in product(
            range(len(padded)), _starts(len(rows), size[0], overlap), _starts(len(columns), size[1], overlap)
        )
    ]
    # A pixel counts for more in the tile that shows more of its surroundings.
    window = torch.outer(_tent(size[0]), _tent(size[1])).to(padded)
    total, weights = torch.zeros_like(padded), torch.zeros_like(padded[:, :1])
    with progress_bar("Tiles", len(places), progress, leave=False) as bar:
        for first in range(0, len(places), batch_size):
            batch = places[first : first + batch_size]
            for place, tile in zip(batch, function(torch.stack([padded[place] for place in batch])), strict=True):
                total[place] += window * tile
                weights[place] += window
            bar.update(len(batch))
    return (total / weights)[..., :height, :width].reshape(images.shape)


def mirrored(images: Tensor, rows: range, columns: range) -> Tensor:
    """These rows and columns of the images, which are reflected at their edges as often as it takes."""
    for axis, wanted in ((-2, rows), (-1, columns)):
        period = 2 * images.shape[axis]
        index = torch.arange(wanted.start, wanted.stop, device=images.device) % period
        images = images.index_select(axis, torch.minimum(index, period - 1 - index))
    return images


def _starts(length: int, size: int, overlap: float) -> list[int]:
    gaps = math.ceil((length - size) / max(math.floor(size * (1 - overlap)), 1))
    return [(length - size) * index // max(gaps, 1) for index in range(gaps + 1)]


def _tent(size: int) -> Tensor:
    rising = torch.arange(1, size + 1)
    return torch.minimum(rising, rising.flip(0)) / size
