"""Checks of values against their declared space. Episodes, data frames and `Online` all use them.

A value is invalid only if it is both undeclared and isolated from the other values of its column. A small bound
violation, a heavy tail and a diverging trajectory are therefore valid.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_ami.core.encoding import Encoder

type Locate = Callable[[int, int], str]  # (row index, column index) -> the value's location, for an error message


@dataclass(frozen=True)
class ValidationConfig:
    """Thresholds for logs and for `Online`.

    Attributes:
        code_distance: a no-data code is at least this fraction of its magnitude from the range of the valid values.
        out_of_bounds_code_distance: the same, for a value that violates a finite bound that the valid values respect.
        large_code: from this magnitude on, a code must instead exceed the valid values by `large_code_ratio`, which is
            more than a diverging trajectory grows in one step.
        large_code_ratio: see `large_code`.
        infinity: a bound of this magnitude counts as infinite, and any isolated value of it as a no-data code.
        min_reward_code: the minimum magnitude of a no-data code in rewards. -99 is often 1 plus a penalty of 100.
        max_overshoot: a value is far out of bounds if it exceeds them by this multiple of their width.
        outlier_distance: an outlier is this many widths from the range of the bounds and of the valid values.
        max_gap_ratio: a gap in time of this many times the longest episode's row count restarts the step index.
        max_imputed_rows: more consecutive incomplete rows than this are an outage, which `skip_missing` leaves a gap.
        significance_level: of the tests for latched flags and for shifted rows.
        min_nonzero_rewards: the nonzero rewards that `Online` must see for each zero one that it takes for a reset.
    """

    code_distance: float = 0.75
    out_of_bounds_code_distance: float = 0.1
    large_code: float = 1e9
    large_code_ratio: float = 1e3
    infinity: float = 1e20
    min_reward_code: float = 999.0
    max_overshoot: float = 1.0
    outlier_distance: float = 10.0
    max_gap_ratio: float = 10.0
    max_imputed_rows: int = 10
    significance_level: float = 1e-3
    min_nonzero_rewards: int = 10


CONFIG = ValidationConfig()
_POWERS_OF_TEN = [float(10**exponent) for exponent in range(9, 39)]  # smaller ones are often real values


def _list_codes() -> np.ndarray:
    """Returns the conventional no-data codes, as float64 and as rounded to float32."""
    nines = [10**digits - 1 + fraction for digits in range(3, 7) for fraction in (0, 0.25, 0.9, 0.99, 0.999)]
    integer_limits = [2**bits - offset for bits in (15, 16, 31, 32, 63, 64) for offset in (0, 1)]
    large = [*_POWERS_OF_TEN, float(np.finfo(np.float32).max)]
    magnitudes = np.array([*nines, 7777, 8888, 9_999_999, *integer_limits, *large], np.float64)
    codes = np.concatenate([magnitudes, -magnitudes, [-99, -99.9, -99.99]])
    return np.setdiff1d([codes, codes.astype(np.float32)], [-1e6, -1e5, 1e5, 1e6])  # float32 rounds 999999.99 up


_CODES = _list_codes()  # sorted


def _is_listed_code(values: np.ndarray) -> np.ndarray:
    """Equals np.isin(values, _CODES), which would sort `values` or loop over the codes."""
    return _CODES.take(_CODES.searchsorted(values), mode="clip") == values


class Interval(NamedTuple):
    """Scalars, or arrays with one entry for each column. NaN stands for an empty interval."""

    low: Any
    high: Any

    @property
    def width(self) -> Any:
        return self.high - self.low

    def include(self, other: Interval) -> Interval:
        return Interval(np.fmin(self.low, other.low), np.fmax(self.high, other.high))

    def compute_distance(self, values: Any) -> Any:
        """Returns the distance of `values` from the interval, which is 0 inside it."""
        return np.abs(values - np.clip(values, self.low, self.high))


UNBOUNDED = Interval(-np.inf, np.inf)

type Detector = Callable[[np.ndarray, Interval, Interval], np.ndarray]  # (values, bounds, valid range) -> mask


def get_bounds(encoder: Encoder) -> Interval:
    """Returns the declared bounds of the columns of `encoder`. They are NaN for a space of variable size."""
    low, high = encoder.column_bounds
    return Interval(np.where(low <= -CONFIG.infinity, -np.inf, low), np.where(high >= CONFIG.infinity, np.inf, high))


def compute_range(values: np.ndarray) -> Interval:
    """Returns the minimum and maximum over axis 0, ignoring NaN."""
    values = values if values.dtype.kind == "f" else values.astype(np.float32)
    return Interval(*(extreme.reduce(values, 0, initial=np.nan).astype(np.float64) for extreme in (np.fmin, np.fmax)))


def resembles_code(values: np.ndarray, bounds: Interval) -> np.ndarray:
    """Returns which finite `values` have the form of a no-data code and are not declared valid by a finite bound."""
    is_undeclared = (bounds.compute_distance(values) > 0) | np.isinf(np.where(values < 0, bounds.low, bounds.high))
    return is_undeclared & (_is_listed_code(values) | (np.abs(values) >= CONFIG.infinity))


def is_code(values: np.ndarray, bounds: Interval, valid_range: Interval) -> np.ndarray:
    """Returns which finite `values` are no-data codes, given the range of the valid values of their column."""
    magnitudes, scale = np.abs(values), np.fmax(np.abs(valid_range.low), np.abs(valid_range.high))
    are_bounds_reliable = ~is_far_out_of_bounds(np.array(valid_range), bounds).any(0)
    violates_bounds = are_bounds_reliable & (bounds.compute_distance(values) > 0)
    min_distance = np.where(violates_bounds, CONFIG.out_of_bounds_code_distance, CONFIG.code_distance)
    is_isolated = np.where(
        magnitudes < CONFIG.large_code,
        valid_range.compute_distance(values) > min_distance * magnitudes,
        magnitudes / CONFIG.large_code_ratio > scale,
    )
    # A column that has only been zero has no scale. A positive value there may be the full scale of a sparse feature.
    is_implausible = (values < 0) | (values >= CONFIG.infinity) | (values > bounds.high)
    return resembles_code(values, bounds) & np.where(scale > 0, is_isolated, is_implausible & _is_listed_code(values))


def is_outlier(values: np.ndarray, bounds: Interval, valid_range: Interval) -> np.ndarray:
    """Returns which finite `values` are far from both their finite bounds and the valid values of their column."""
    extent = bounds.include(valid_range)
    return (extent.width > 0) & (extent.compute_distance(values) > CONFIG.outlier_distance * extent.width)


def is_far_out_of_bounds(values: np.ndarray, bounds: Interval) -> np.ndarray:
    return (bounds.width > 0) & (bounds.compute_distance(values) > CONFIG.max_overshoot * bounds.width)


def _find_isolated(candidates: np.ndarray, bounds: Interval, valid_range: Interval, detect: Detector) -> np.ndarray:
    """Extends `valid_range` by the `candidates` (N,) that `detect` accepts until none is left. Returns the others."""
    while len(candidates) and not (is_rejected := detect(candidates, bounds, valid_range)).all():
        valid_range = valid_range.include(compute_range(candidates[~is_rejected]))
        candidates = candidates[is_rejected]
    return candidates


def find_codes(values: np.ndarray, bounds: Interval) -> np.ndarray:
    """Returns the mask of the no-data codes in `values` (N, D). Values that are not finite are ignored."""
    mask, extremes = np.zeros(values.shape, bool), compute_range(values)
    is_declared = np.isfinite(bounds.width) & (extremes.low >= bounds.low) & (extremes.high <= bounds.high)
    for index in np.flatnonzero(~is_declared):
        column, own_bounds = values[:, index].astype(np.float64), Interval(bounds.low[index], bounds.high[index])
        finite = column[np.isfinite(column)]
        is_candidate = resembles_code(finite, own_bounds)
        if is_candidate.any() and not is_candidate.all():
            codes = _find_isolated(finite[is_candidate], own_bounds, compute_range(finite[~is_candidate]), is_code)
            mask[:, index] = np.isin(column, codes)
    return mask


def find_outliers(values: np.ndarray, bounds: Interval, accept_median: bool) -> np.ndarray:
    """Returns the mask of the outliers in the finite `values` (N, D).

    With `accept_median`, a column's median is valid wherever it lies, as it is under bounds that are a placeholder.
    """
    mask, extremes = np.zeros(values.shape, bool), compute_range(values)
    for index in np.flatnonzero(is_outlier(np.array(extremes), bounds, bounds).any(0)):
        column, own_bounds = values[:, index].astype(np.float64), Interval(bounds.low[index], bounds.high[index])
        median = np.quantile(column, 0.5, method="lower") if accept_median else np.nan
        mask[:, index] = np.isin(column, _find_isolated(column, own_bounds, Interval(median, median), is_outlier))
    return mask


def can_be_reward_code(rewards: Any, terminated: Any) -> Any:
    """Returns False for the rewards that may be designed penalties: a power of ten, or -9999 on a terminal step."""
    magnitudes = np.abs(rewards)
    may_be_penalty = terminated | (magnitudes < CONFIG.min_reward_code) | np.isin(magnitudes, _POWERS_OF_TEN)
    return np.logical_not(may_be_penalty) | (magnitudes >= CONFIG.infinity)


def refuse_first(mask: np.ndarray, values: np.ndarray, locate: Locate, problem: str) -> None:
    """Raises ValueError for the first entry of `values` (N, D) in `mask`, if there is one."""
    if mask.any():
        row, column = divmod(int(mask.argmax()), mask.shape[1])
        raise ValueError(f"{locate(row, column)} is {values[row, column]:.10g}, {problem}")


def check_rows(rows: Tensor, encoder: Encoder, locate: Locate) -> None:
    """Raises ValueError unless `rows` (N, D) are finite, and valid indexes where the space is discrete."""
    check_finite(rows, locate)
    if len(invalid := encoder.invalid_indexes(rows)):
        raise ValueError(f"{locate(*invalid[0].tolist())} is not a value of {encoder.space}")


def check_finite(rows: Tensor, locate: Locate) -> None:
    if not (finite := rows.isfinite()).all():
        row, column = (~finite).nonzero()[0].tolist()
        raise ValueError(f"{locate(row, column)} is missing or infinite")


def check_range(rows: Tensor, encoder: Encoder, argument: str, locate: Locate) -> None:
    """Raises ValueError for a no-data code or an outlier in the finite `rows` (N, D).

    `argument` is "observation_space" or "action_space".
    """
    values, bounds = rows.numpy(), get_bounds(encoder)
    advice = f"If the value is real, declare finite bounds that include it: {argument}=Box(low, high)"
    problem = "a no-data code outside its column's range. Replace it, or for a data frame pass skip_missing=True"
    refuse_first(find_codes(values, bounds), values, locate, f"{problem}. {advice}")
    if argument == "action_space":
        advice += ", or if the system clipped it, clip it too: np.clip(actions, low, high)"
    outliers = find_outliers(values, bounds, accept_median=argument == "observation_space")
    problem = (
        f"far outside the bounds of {encoder.space}. Check its units. If it stands for a missing value, replace it, or "
        "in a data frame write NaN and pass skip_missing=True"
    )
    refuse_first(outliers, values, locate, f"{problem}. {advice}")


def check_rewards(rewards: np.ndarray, terminated: np.ndarray, locate: Locate) -> None:
    """Raises ValueError for a no-data code in `rewards` (N,). `terminated` (N,) marks the terminal steps."""
    problem = (
        "a no-data code outside the range of the other rewards. Replace it with the real reward, or in a data frame "
        "with NaN and pass skip_missing=True. Write a real penalty as another number, such as -10000 for -9999"
    )
    codes = find_codes(rewards[:, None], Interval(np.array([-np.inf]), np.array([np.inf])))
    refuse_first(codes & can_be_reward_code(rewards, terminated)[:, None], rewards[:, None], locate, problem)


def convert_flags(values: np.ndarray, locate: Locate) -> np.ndarray:
    """Returns `values` (N,) as bools. Raises ValueError unless each is 0 or 1."""
    if len(others := np.flatnonzero((values != 0) & (values != 1))):
        raise ValueError(f"{locate(int(others[0]), 0)} must be True or False, got {values[others[0]]:g}")
    return values == 1


def clip_actions(actions: Tensor, encoder: Encoder) -> tuple[Tensor, Tensor | None]:
    """Clips `actions` (S, A) to their bounds, as the base policies' actions are clipped.

    Also returns the mask (S,) of the steps that may be in other units, or None: those far out of bounds, in a column
    where they are most of the violations. Only the base policies can tell these from the commands of a saturated
    high-gain controller.
    """
    values, bounds = actions.numpy(), get_bounds(encoder)
    clipped = np.fmin(np.fmax(values, bounds.low), bounds.high).astype(values.dtype)
    is_violation, is_far = ~np.isclose(clipped, values), is_far_out_of_bounds(values, bounds)
    if is_violation.all(0).any():
        raise ValueError(
            f"column {is_violation.all(0).argmax()} of the actions is never within {encoder.space}. Check its units, "
            "or if the system clipped it, clip it too: np.clip(actions, low, high)"
        )
    is_suspect = is_far[:, 2 * is_far.sum(0) > is_violation.sum(0)].any(1)
    return torch.from_numpy(clipped), torch.from_numpy(is_suspect) if is_suspect.any() else None
