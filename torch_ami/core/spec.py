"""All that a learner or an oracle is told about a problem."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

type ImageFields = tuple[int, int, int, bool, int]  # an `Image` as plain data


class Image(NamedTuple):
    """How its pixels lie in a row."""

    height: int
    width: int
    channels: int
    channels_first: bool
    first: int = 0  # column

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels


@dataclass(frozen=True)
class Spec:
    """Learners see an observation as a flat row of D numbers.

    `categories[d]` is 0 if column d is continuous, and n if it holds an index from 0 to n - 1.
    """

    horizon: int
    names: tuple[str, ...]  # of the base policies
    categories: tuple[int, ...]
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    own_starts: bool = True  # the starts can be repeated, and their distribution stays the same
    action_categories: tuple[int, ...] = ()  # as `categories`, for the A columns of an action
    min_dwell: int = 1
    switch_cost: float = 0.0
    image: Image | None = None  # the largest in an observation, if it has any

    @property
    def policies(self) -> int:
        return len(self.names)

    @property
    def columns(self) -> int:
        return len(self.categories)

    def without(self, image: Image | None) -> Spec:
        """The same, with only the columns beside that image."""
        if image is None:
            return self
        categories = self.categories[: image.first] + self.categories[image.first + image.size :]
        return replace(self, categories=categories, image=None)

    def of_actions(self) -> Spec:
        """The same, with an action's columns in place of an observation's."""
        return replace(self, categories=self.action_categories or (0,), image=None)
