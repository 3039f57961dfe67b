"""Reads a data frame with a row for each step."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Space
from torch import Tensor

from torch_ami.core.encoding import Encoder
from torch_ami.logs import validation
from torch_ami.logs.columns import ColumnReader
from torch_ami.logs.imputation import fill_within_episodes, find_events, select_steps
from torch_ami.logs.records import Records
from torch_ami.logs.timeline import Timeline

type Names = Sequence[Hashable] | Mapping[str, Any]


class Field(NamedTuple):
    """The observations or the actions of a frame."""

    numbers: np.ndarray  # (rows, D) float64 in the frame's row order, with discrete values counted from 0
    columns: list[Hashable]  # (D,) the column that each number is from
    feature_names: tuple[str, ...]  # (D,)
    encoder: Encoder


def read_field(reader: ColumnReader, argument: str, names: Names, space: Space | None) -> Field:
    """Reads the columns `names` as values of `space`, which defaults to an unbounded Box of float64."""
    columns, tables = zip(*_read_columns(reader, argument, names, space), strict=True)
    numbers, widths = np.concatenate(tables, 1), [table.shape[1] for table in tables]
    encoder = Encoder(Box(-np.inf, np.inf, numbers.shape[1:], np.float64) if space is None else space)
    if not encoder.is_lossless:
        raise ValueError(f"columns of numbers cannot hold values of {space}. Use ami.Logs(episodes, ...)")
    entries = [(name, index, width) for name, width in zip(columns, widths, strict=True) for index in range(width)]
    feature_names = tuple(str(name) if width == 1 else f"{name}[{index}]" for name, index, width in entries)
    return Field(numbers - encoder.column_starts, [entry[0] for entry in entries], feature_names, encoder)


def _read_columns(
    reader: ColumnReader, argument: str, names: Any, space: Space | None
) -> list[tuple[Hashable, np.ndarray]]:
    """Returns (name, numbers) in the order of an encoded row. For a Dict space, that is the order of its keys."""
    if isinstance(space, Dict):
        by_key = names if isinstance(names, Mapping) else {name: name for name in _list_names(names)}
        if set(by_key) != set(space.spaces):
            raise ValueError(
                f"{argument} must give the column or columns for each of the keys {list(space.spaces)}, as in "
                f'{{{next(iter(space.spaces))!r}: "its column", ...}}. Got {list(by_key)}'
            )
        parts = (_read_columns(reader, f"{argument}[{key!r}]", by_key[key], part) for key, part in space.items())
        return [column for part in parts for column in part]
    if isinstance(names, Mapping):
        raise TypeError(f"{argument} may be a dict only for a Dict space, so pass that space too, or a list of columns")
    if isinstance(names, set | frozenset) and len(names) > 1:
        raise TypeError(f"{argument} is a set, which has no order. Pass a list in the base policies' order")
    columns = [(name, reader.read_numbers(name)) for name in _list_names(names)]
    if not columns:
        raise ValueError(f"{argument} must name at least one column")
    count = sum(numbers.shape[1] for _, numbers in columns)
    if space is not None and (encoder := Encoder(space)).is_lossless and count != len(encoder.categories):
        raise ValueError(f"{argument}: {count} columns do not fit {space}, which has {len(encoder.categories)}")
    return columns


def _list_names(names: Any) -> list[Hashable]:
    return [names] if isinstance(names, str | int) else list(names)


def read_records(
    reader: ColumnReader,
    observations: Field,
    actions: Field,
    reward: Hashable,
    time: Hashable,
    episode: Hashable | None,
    terminated: Hashable | bool | None,
    skip_missing: bool,
) -> tuple[Records, np.ndarray]:
    """Returns the records, and (S,) each step's position in the frame. The arguments are as in `Logs.from_frame`."""
    numbers = np.column_stack([observations.numbers, actions.numbers, reader.read_scalars(reward)])
    timeline = Timeline(reader, time, episode, numbers)
    numbers, elapsed = numbers[timeline.order], timeline.elapsed
    width = len(observations.columns)
    states, controls, rewards = numbers[:, :width], numbers[:, width:-1], numbers[:, -1]  # views
    is_blank = np.isnan(numbers[:, width:]).all(1)
    is_terminal = timeline.find_terminal_rows(terminated, is_blank)
    has_next = np.append(elapsed[1:] == 1, False) & ~is_terminal  # the next row holds the next observation
    is_closing = is_blank & ~has_next  # the row holds only the observation that ends a segment
    terminates = (is_terminal & ~is_closing) | (has_next & np.roll(is_closing & is_terminal, -1))
    begins_episode = (elapsed == 0) | np.roll(is_terminal, 1)

    numbers[np.isinf(numbers)] = np.nan
    if skip_missing:  # a code among the rewards is always refused, since it could be a real penalty
        states[validation.find_codes(states, validation.get_bounds(observations.encoder))] = np.nan
        controls[validation.find_codes(controls, validation.get_bounds(actions.encoder))] = np.nan
    is_missing = np.isnan(numbers)
    is_observed, is_complete = ~is_missing[:, :width].any(1), ~is_missing.any(1)
    is_missing[is_closing, width:] = False
    locate = reader.make_locator([*observations.columns, *actions.columns, reward], timeline.order)
    if is_missing.any() and not skip_missing:
        location = locate(*np.argwhere(is_missing)[0].tolist())
        raise ValueError(f"{location} is missing or infinite. Fill it in, or pass skip_missing=True")
    if not is_complete.any():
        raise ValueError("the logs hold no step")

    is_event = find_events(is_complete, rewards, terminates)
    is_step = select_steps(is_complete, ~np.isnan(rewards), is_event)
    if not is_complete[is_step].all():
        medians = np.nanquantile(states, 0.5, axis=0, method="lower")
        fill_within_episodes(numbers[:, :-1], begins_episode)
        np.copyto(states, medians, where=np.isnan(states))  # not for actions, which identify the policy
        is_step &= ~np.isnan(controls).any(1)
    is_unknown = np.isnan(numbers) & is_event[:, None]
    is_unknown[:, -1] |= is_terminal & ~terminates & ~np.roll(terminates, 1) & ~np.roll(is_terminal, 1)
    if is_unknown.any():
        raise ValueError(
            f"{locate(*np.argwhere(is_unknown)[0].tolist())} is missing and cannot be imputed, and skipping the row "
            "would drop a reward or a termination. Fill in the value"
        )

    is_joined = is_step & has_next & np.roll(is_step, -1)  # to the next row, in one segment
    starts, ends = np.flatnonzero(is_step & ~np.roll(is_joined, 1)), np.flatnonzero(is_step & ~is_joined)
    following = (ends + 1) % len(numbers)
    has_last = has_next[ends] & is_observed[following]
    is_used = is_step.copy()
    is_used[following[has_last]] = True
    rows = _encode(reader, timeline.order, observations, states, is_used, "observation_space")
    action_rows = _encode(reader, timeline.order, actions, controls, is_step, "action_space")
    positions = timeline.order[is_step]
    validation.check_rewards(rewards[is_step], terminates[is_step], reader.make_locator([reward], positions))

    total_elapsed = elapsed.cumsum()
    steps = total_elapsed - np.maximum.accumulate(np.where(begins_episode, total_elapsed, 0))
    records = Records(
        rows=rows[torch.from_numpy(is_step)],
        actions=action_rows[torch.from_numpy(is_step)],
        rewards=torch.from_numpy(rewards[is_step]),
        lengths=torch.from_numpy(ends - starts + 1),
        firsts=torch.from_numpy(steps[starts]),
        last=rows[torch.from_numpy(following)].where(torch.from_numpy(has_last)[:, None], torch.nan),
        terminated=torch.from_numpy(terminates[ends]),
    )
    return records, positions


def _encode(
    reader: ColumnReader, order: np.ndarray, field: Field, numbers: np.ndarray, is_used: np.ndarray, argument: str
) -> Tensor:
    """Returns `numbers` (rows, D) in the dtype of the field's encoder, after validating the rows in `is_used`."""
    rows = torch.from_numpy(numbers).to(field.encoder.torch_dtype)
    used_rows, locate = rows[torch.from_numpy(is_used)], reader.make_locator(field.columns, order[is_used])
    validation.check_rows(used_rows, field.encoder, locate)
    validation.check_range(used_rows, field.encoder, argument, locate)
    return rows
