"""Reads episodes that have Minari's fields."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ami.core import spaces
from torch_ami.core.encoding import Encoder
from torch_ami.logs.records import Records
from torch_ami.logs.validation import Locate, check_finite, check_range, check_rewards, check_rows, convert_flags

_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")


def read_episodes(episodes: Iterable[Any], encode: Encoder, encode_actions: Encoder) -> Records:
    _check_lossless_storage(episodes, encode, encode_actions)
    parts = {}
    for number, episode in enumerate(episodes):
        try:
            part = _read(episode, encode, encode_actions)
        except ValueError as error:
            raise ValueError(f"episode {number}: {error}") from None
        if part is not None:
            parts[number] = part
    if not parts:
        raise ValueError("the logs hold no step")
    records = Records.together(list(parts.values()))
    _check_ranges(records, list(parts), encode, encode_actions)
    return records


def _check_lossless_storage(dataset: Any, *encoders: Encoder) -> None:
    """Raises ValueError for a Minari dataset whose images are stored as JPEG."""
    if not getattr(getattr(dataset, "storage", None), "jpeg_encoding", False):
        return
    from minari.dataset.minari_storage import is_image_space

    def has_image(encoder: Encoder) -> bool:
        return is_image_space(encoder.space) or any(map(has_image, encoder.parts.values()))

    if any(map(has_image, encoders)):
        raise ValueError(
            "this Minari dataset stores its images as JPEG, so they differ from those that the base policies acted on. "
            "Record it with minari.DataCollector(env, jpeg_encoding=False). If the policies are insensitive to the "
            "compression, write ami.Logs(list(dataset), dataset.observation_space, dataset.action_space)"
        )


def _check_ranges(records: Records, episode_numbers: list[int], encode: Encoder, encode_actions: Encoder) -> None:
    """Validates all episodes together, since one alone may be too short to show a column's range."""
    final_steps = records.starts + records.lengths - 1

    def make_locator(field: str) -> Locate:
        def locate(row: int, column: int) -> str:
            owners = torch.cat([records.owners, torch.arange(len(records.lengths))])
            step = int(torch.cat([records.steps, records.lengths])[row])
            return f"episode {episode_numbers[int(owners[row])]}: {_make_locator(field)(step, column)}"

        return locate

    check_range(torch.cat([records.rows, records.last]), encode, "observation_space", make_locator("observations"))
    check_range(records.actions, encode_actions, "action_space", make_locator("actions"))
    terminates = torch.zeros(len(records.rewards), dtype=torch.bool).index_put_((final_steps,), records.terminated)
    check_rewards(records.rewards.numpy(), terminates.numpy(), make_locator("rewards"))


def _read(episode: Any, encode: Encoder, encode_actions: Encoder) -> Records | None:
    """None for an episode that was reset and never stepped."""
    fields = (
        episode if isinstance(episode, Mapping) else {x: getattr(episode, x) for x in _FIELDS if hasattr(episode, x)}
    )
    if missing := [name for name in _FIELDS if name not in fields]:
        raise ValueError(f"it is a {type(episode).__name__} with no {missing[0]!r}. It needs {', '.join(_FIELDS)}")
    rewards, terminations, truncations = (_numbers(fields, name) for name in _FIELDS[2:])
    steps = len(rewards)
    if not steps:
        return None
    rows = _rows(fields, "observations", encode)
    actions = _rows(fields, "actions", encode_actions)
    if len(rows) != steps + 1:
        raise ValueError(
            f"it has {steps} rewards, so it needs {steps + 1} observations, the one after the last step included, "
            f"but has {len(rows)}"
        )
    for name, column in (("actions", actions), ("terminations", terminations), ("truncations", truncations)):
        if len(column) != steps:
            raise ValueError(f"it has {steps} rewards, but {len(column)} {name}")
    check_finite(torch.from_numpy(rewards)[:, None], _make_locator("rewards"))
    terminated = _ending(terminations, "terminations")
    _ending(truncations, "truncations")
    return Records(
        rows=rows[:-1],
        actions=actions,
        rewards=torch.from_numpy(rewards),
        lengths=torch.tensor([steps]),
        firsts=torch.tensor([0]),
        last=rows[-1:],
        terminated=torch.tensor([terminated]),
    )


def _make_locator(field: str) -> Locate:
    has_columns = field in ("observations", "actions")
    return lambda row, column: f"{field}, row {row}, column {column}," if has_columns else f"{field}, row {row},"


def _numbers(fields: Mapping[str, Any], name: str) -> np.ndarray:
    try:
        numbers = np.array(spaces.to_numpy(fields[name]), np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers: {error}") from None
    if not numbers.ndim or numbers.size != len(numbers):
        raise ValueError(f"{name} must have one number for each step, got shape {numbers.shape}")
    return numbers.ravel()


def _rows(fields: Mapping[str, Any], name: str, encode: Encoder) -> Tensor:
    try:
        batch = spaces.as_batch(encode.space, fields[name])
        if encode.is_array and len(encode.categories) == 1:  # a single number may come with or without its axis
            batch = batch.reshape(len(batch), *(encode.space.shape or ()))
        rows = encode(spaces.leaves(spaces.to_numpy, batch))
    except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
        raise ValueError(f"{name} do not fit {encode.space}: {error}") from None
    check_rows(rows, encode, _make_locator(name))
    return rows


def _ending(flags: np.ndarray, name: str) -> bool:
    ends = convert_flags(flags, _make_locator(name))
    if ends[:-1].any():
        raise ValueError(f"{name}, row {ends.argmax()}, ends it, but it has {len(ends)} steps. Split it there")
    return bool(ends[-1])
