"""Checks for logs that are used with other spaces or feature names than those they were read with."""

import numpy as np
from gymnasium.spaces import Space
from torch import Tensor

from torch_ami.core.encoding import Encoder
from torch_ami.logs import validation
from torch_ami.logs.records import Records


def find_column_order(logged: tuple[str, ...] | None, expected: tuple[str, ...] | None) -> list[int] | None:
    """Returns the index in `logged` of each name in `expected`, or None if no name moves.

    Raises ValueError if a name moves and others differ, so that the order is ambiguous.
    """
    if logged is None or expected is None or len(logged) != len(expected):
        return None
    if not any(name != own and name in logged for name, own in zip(expected, logged, strict=True)):
        return None
    if sorted(logged) != sorted(expected):
        raise ValueError(describe_name_conflict(logged, expected))
    return [logged.index(name) for name in expected]


def describe_name_conflict(logged: tuple[str, ...] | None, expected: tuple[str, ...] | None) -> str:
    return (
        f"feature_names is {expected}, but the logs have their columns in another order: {logged}. Pass both in the "
        "order that the base policies take: Logs.from_frame(observations=[...]) and feature_names=[...]"
    )


def convert_records(
    records: Records, sources: tuple[Encoder, Encoder], targets: tuple[Encoder, Encoder], order: list[int] | None
) -> Records:
    """Returns `records` in the dtypes of the `targets`, validated against the bounds that differ from the `sources`.

    Each pair is for observations and actions. `order` permutes the columns of the observations.
    """
    for name, source, target in zip(("observations", "actions"), sources, targets, strict=True):
        if source.layout != target.layout:
            raise ValueError(
                f"the logs have {name} from {source.space}, which do not fit {target.space}. Make them with that space"
            )
    rows, last = (part if order is None else part[:, order] for part in (records.rows, records.last))
    rows, last = rows.to(targets[0].torch_dtype), last.to(targets[0].torch_dtype)
    actions = records.actions.to(targets[1].torch_dtype)
    if order is not None:
        _check_values("observation", rows, targets[0])
    for name, values, source, target in zip(("observation", "action"), (rows, actions), sources, targets, strict=True):
        if _has_new_bounds(source, target):
            _check_values(name, values, target)
    return records._replace(rows=rows, last=last, actions=actions)


def _has_new_bounds(source: Encoder, target: Encoder) -> bool:
    """Returns whether `target` has a finite bound that `source` does not imply."""
    old, new = validation.get_bounds(source), validation.get_bounds(target)
    return bool(((new.low > old.low) | (new.high < old.high)).any())


def _check_values(name: str, rows: Tensor, encoder: Encoder) -> None:
    def locate(row: int, column: int) -> str:
        return f"in the logs, step {row}, column {column} of the {name}s,"

    validation.check_rows(rows, encoder, locate)
    validation.check_range(rows, encoder, f"{name}_space", locate)


def check_common_units(name: str, first: Tensor, first_space: Space, second: Tensor, second_space: Space) -> None:
    """Raises ValueError if a column is mostly far outside either space in one of two logs, but not in the other."""
    if first_space == second_space:
        return
    medians = np.array([rows.median(0).values.numpy() for rows in (first, second)], np.float64)
    for space in (first_space, second_space):
        is_far = validation.is_far_out_of_bounds(medians, validation.get_bounds(Encoder(space)))
        if len(columns := np.flatnonzero(is_far[0] != is_far[1])):
            raise ValueError(
                f"column {columns[0]} of the {name}s has the medians {medians[0, columns[0]]:g} and "
                f"{medians[1, columns[0]]:g} in these logs, one of which is far outside the bounds of {space}. Check "
                f"their units. If they are the same, read both logs with the same {name}_space"
            )
