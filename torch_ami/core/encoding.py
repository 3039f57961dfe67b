"""Observations and actions as the flat rows that learners see."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.spaces import Space
from torch import Tensor

from torch_ami.core.spaces import ARRAYS, Batch, as_batch, unknown_space
from torch_ami.core.spec import Image

_SMALLEST_IMAGE = 16  # pixels along a side. Anything smaller is a grid of codes, as MiniGrid's view is
_EXACT_INDEX = 2**24  # float32 holds every whole number up to here


class Encoder:
    """Maps a batch of observations to rows (N, D): float32, or float64 if float32 would round the space's values.

    A discrete value stays one index column, counted from 0. `categories` is as in `Spec`.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.parts: dict[Any, Encoder] = {}
        self.start: np.ndarray | None = None
        self.dtype: Any = np.float32
        if isinstance(space, spaces.Dict | spaces.Tuple):
            members = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
            self.parts = {key: Encoder(part) for key, part in members}
            self.categories: tuple[int, ...] = sum((part.categories for part in self.parts.values()), ())
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            self.categories = tuple(sizes.tolist())
            self.start = np.ravel(space.start).astype(np.int64) if np.any(space.start) else None
            self.dtype = np.float64 if sizes.max() > _EXACT_INDEX else np.float32
        elif isinstance(space, spaces.Box | spaces.MultiBinary):
            self.categories = (0 if isinstance(space, spaces.Box) else 2,) * math.prod(space.shape)
            self.dtype = np.float64 if space.dtype == np.float64 or _has_large_integers(space) else np.float32
        else:
            self.categories, self.summary = _summary(space)
        self._discrete = np.flatnonzero(self.categories)
        self._sizes = np.array(self.categories)[self._discrete]
        self.is_array = isinstance(space, ARRAYS)
        self.is_lossless: bool = all(part.is_lossless for part in self.parts.values()) if self.parts else self.is_array

    @property
    def torch_dtype(self) -> torch.dtype:
        is_double = self.dtype is np.float64 or any(part.torch_dtype == torch.float64 for part in self.parts.values())
        return torch.float64 if is_double else torch.float32

    @property
    def digest_dtype(self) -> torch.dtype:
        """The dtype in which rows are hashed. Saved digests have a Box of large integers as float32."""
        if self.parts:
            return reduce(torch.promote_types, (part.digest_dtype for part in self.parts.values()))
        return torch.float32 if _has_large_integers(self.space) else self.torch_dtype

    @property
    def image(self) -> Image | None:
        """The largest Box of bytes with two axes, or three of which the shorter end is the channels."""
        if self.parts:
            firsts = accumulate((len(part.categories) for part in self.parts.values()), initial=0)
            found = zip((part.image for part in self.parts.values()), firsts, strict=False)
            images = [image._replace(first=first + image.first) for image, first in found if image]
            return max(images, key=lambda image: image.size, default=None)
        shape = self.space.shape or ()
        if not isinstance(self.space, spaces.Box) or self.space.dtype != np.uint8 or len(shape) not in (2, 3):
            return None
        a, b, c = (*shape, 1)[:3]
        image = Image(b, c, a, channels_first=True) if a < c else Image(a, b, c, channels_first=False)
        return image if min(image.height, image.width) >= _SMALLEST_IMAGE else None

    @property
    def layout(self) -> Any:
        """Equal for two spaces whose rows mean the same, whatever their bounds and number types."""
        if self.parts:
            return [(key, part.layout) for key, part in self.parts.items()]
        return self.categories, None if self.start is None else self.start.tolist()

    @property
    def column_starts(self) -> np.ndarray:
        """(D,) what to add to a row for the space's own numbers, where discrete values do not start at 0."""
        if self.parts:
            return np.concatenate([part.column_starts for part in self.parts.values()])
        return np.zeros(len(self.categories)) if self.start is None else self.start

    @property
    def column_bounds(self) -> np.ndarray:
        """(2, D) the declared minimum and maximum of each column of a row. NaN where the space declares none."""
        if self.parts:
            return np.concatenate([part.column_bounds for part in self.parts.values()], 1)
        if isinstance(self.space, spaces.Box):
            return np.array([self.space.low.ravel(), self.space.high.ravel()], np.float64)
        sizes = np.array(self.categories, np.float64)
        return np.where(sizes > 0, [np.zeros_like(sizes), sizes - 1], np.nan)

    def column_names(self, whole: str, is_part: bool = False) -> list[str]:
        """A name for each column of the value `whole`: a Dict's keys, and otherwise places, as in whole[0]."""
        if isinstance(self.space, spaces.Dict):
            prefix = f"{whole}." if is_part else ""
            return [name for key, part in self.parts.items() for name in part.column_names(f"{prefix}{key}", True)]
        if self.parts:
            return [name for key, part in self.parts.items() for name in part.column_names(f"{whole}[{key}]", True)]
        return [whole] if len(self.categories) == 1 else [f"{whole}[{i}]" for i in range(len(self.categories))]

    def __call__(self, batch: Batch) -> Tensor:
        if self.parts:
            return torch.cat([part(batch[key]) for key, part in self.parts.items()], 1)
        if not self.is_array:
            return torch.from_numpy(np.array([self.summary(item) for item in batch], np.float32))
        if batch.ndim == 0 or batch.shape[1:] != self.space.shape:
            raise ValueError(
                f"observations must be a batch of shape {('N', *(self.space.shape or ()))} from {self.space}, "
                f"got shape {tuple(batch.shape)}"
            )
        rows = batch.reshape(batch.shape[0], len(self.categories))
        if isinstance(rows, Tensor):
            rows = rows if self.start is None else rows - torch.as_tensor(self.start, device=rows.device)
            return rows.to(self.torch_dtype, copy=True)
        return torch.from_numpy((rows if self.start is None else rows - self.start).astype(self.dtype))

    def invalid_indexes(self, rows: Tensor) -> np.ndarray:
        """(P, 2) the row and the column of each discrete value in `rows` (N, D) that the space does not have."""
        indexes = rows.numpy()[:, self._discrete]
        found, digits = ((indexes < 0) | (indexes >= self._sizes) | (indexes != indexes.round())).nonzero()
        return np.stack([found, self._discrete[digits]], 1)

    def check_indexes(self, rows: Tensor) -> None:
        if len(self._discrete) and len(invalid := self.invalid_indexes(rows)):
            row, column = invalid[0]
            name, value = self.column_names("observation")[column], rows[row, column] + self.column_starts[column]
            raise ValueError(f"{name} is {value:g}, which is not a value of {self.space}")

    def decode(self, rows: np.ndarray) -> Batch:
        """Rows (N, D) as the batch that they came from. Only for a space that `is_lossless`."""
        if self.parts:
            ends = np.cumsum([len(part.categories) for part in self.parts.values()])
            columns = zip(self.parts.items(), np.split(rows, ends[:-1], axis=1), strict=True)
            parts = {key: part.decode(own) for (key, part), own in columns}
            return parts if isinstance(self.space, spaces.Dict) else tuple(parts.values())
        values = rows if self.start is None else rows + self.start
        return values.astype(self.space.dtype).reshape(len(rows), *(self.space.shape or ()))


def _has_large_integers(space: Space) -> bool:
    """Returns whether `space` is a Box of integers whose bounds exceed the range that float32 represents exactly."""
    if not isinstance(space, spaces.Box) or np.dtype(space.dtype).kind not in "iu":
        return False
    return int(space.low.min(initial=0)) < -_EXACT_INDEX or int(space.high.max(initial=0)) > _EXACT_INDEX


def _summary(space: Space) -> tuple[tuple[int, ...], Callable[[Any], Any]]:
    """Categories, and a fixed-size summary of one value, for the spaces whose values vary in size."""
    if isinstance(space, spaces.Text):
        index = {character: i + 1 for i, character in enumerate(space.characters)}
        size = space.max_length
        return (len(index) + 1,) * size, lambda text: [index[c] for c in text] + [0] * (size - len(text))
    if isinstance(space, spaces.OneOf):
        options = [Encoder(part) for part in space.spaces]

        def one_of(item: Any) -> list[float]:
            chosen = ([item[1]] if i == item[0] else [] for i in range(len(options)))
            return [x for option, items in zip(options, chosen, strict=True) for x in _pooled(option, items)]

        return (0,) * sum(2 * len(option.categories) + 1 for option in options), one_of
    if isinstance(space, spaces.Sequence):
        element = Encoder(space.feature_space)
        return (0,) * (2 * len(element.categories) + 1), lambda items: _pooled(
            element, items if space.stack else list(items)
        )
    if isinstance(space, spaces.Graph):
        nodes, edges = Encoder(space.node_space), Encoder(space.edge_space or spaces.Discrete(1))

        def graph(item: Any) -> list[float]:
            return _pooled(nodes, item.nodes) + _pooled(edges, [] if item.edges is None else item.edges)

        return (0,) * (2 * len(nodes.categories) + 2 * len(edges.categories) + 2), graph
    raise unknown_space(space)


def _pooled(encoder: Encoder, items: Batch) -> list[float]:
    """How many items there are, their mean, and the last of them."""
    rows = encoder(as_batch(encoder.space, items)) if len(items) else torch.empty(0)
    if not len(rows):
        return [0.0] * (2 * len(encoder.categories) + 1)
    return [len(rows), *rows.mean(0).tolist(), *rows[-1].tolist()]
