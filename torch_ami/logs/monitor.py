"""The validation of logs, applied to one step at a time for `Online`."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_ami.core.encoding import Encoder
from torch_ami.logs import validation
from torch_ami.logs.validation import CONFIG, Interval


class Reading(NamedTuple):
    """An observation, and the state of the `ObservationFilter` after it."""

    raw: Tensor  # (1, D) as given
    rows: Tensor  # (1, D) with each invalid value replaced by the last valid one
    is_invalid: np.ndarray | None  # (D,), or None if every value is valid
    valid_range: Interval


class ObservationFilter:
    """Keeps no-data codes and outliers from the selector and the learner, with a zero-order hold."""

    def __init__(self, encoder: Encoder, feature_names: tuple[str, ...] | None) -> None:
        self._encoder, self._feature_names = encoder, feature_names
        self._bounds = validation.get_bounds(encoder)
        self._is_checked = ~np.isnan(self._bounds.low)
        # Values within finite bounds need no further check, so the range starts there.
        self._initial_range = Interval(*np.where(np.isfinite(self._bounds.width), self._bounds, np.nan))
        self.last: Reading | None = None

    def read(self, raw: Tensor) -> Reading:
        """Validates `raw` (1, D) and warns when a fault begins. The state changes only when `last` is assigned."""
        last, values = self.last, raw.numpy()[0]
        valid_range = self._initial_range if last is None else last.valid_range
        is_known = (values >= valid_range.low) & (values <= valid_range.high)
        if np.count_nonzero(is_known) == len(values) or not np.isfinite(values).all():  # `Rollout` refuses NaN
            return Reading(raw, raw, None, valid_range)
        values = values.astype(np.float64)
        resembles_code = validation.resembles_code(values, self._bounds)
        is_invalid = validation.is_code(values, self._bounds, valid_range) if resembles_code.any() else resembles_code
        if last is not None:
            is_outlier = validation.is_outlier(values, self._bounds, valid_range) & self._is_checked
            if last.is_invalid is not None:  # an outlier that persists and varies is a signal with wrong bounds
                is_outlier &= ~last.is_invalid | (values == last.raw.numpy()[0])
            is_invalid |= is_outlier
        has_scale = np.fmax(np.abs(valid_range.low), np.abs(valid_range.high)) > 0
        accepted = np.where(is_invalid | (resembles_code & ~has_scale), np.nan, values)
        valid_range = valid_range.include(Interval(accepted, accepted))
        if not is_invalid.any():
            return Reading(raw, raw, None, valid_range)
        if last is None:
            raise ValueError(
                f"{self._describe_fault(values, is_invalid)}, and there is no earlier reading to use instead. Call act "
                "again with a valid observation. If the value is real, declare finite bounds that include it: "
                "observation_space=Box(low, high)"
            )
        if (is_new := is_invalid if last.is_invalid is None else is_invalid & ~last.is_invalid).any():
            warnings.warn(
                f"{self._describe_fault(values, is_new)}. Until it is valid again, the selector and the learner use "
                "its last valid value. The base policies and the guard receive it unchanged. If the value is real, "
                "declare finite bounds that include it: observation_space=Box(low, high)",
                RuntimeWarning,
                stacklevel=3,
            )
        return Reading(raw, last.rows.where(torch.from_numpy(is_invalid), raw), is_invalid, valid_range)

    def _describe_fault(self, values: np.ndarray, is_invalid: np.ndarray) -> str:
        column = int(is_invalid.argmax())
        name = (self._feature_names or self._encoder.column_names("observation"))[column]
        return f"{name} is {values[column]:.10g}, a no-data code or an outlier outside its range"


class RewardChecker:
    """Refuses no-data codes among rewards. Unlike an observation, a reward has no safe substitute."""

    def __init__(self) -> None:
        self._low = self._high = 0.0

    def check_reward(self, reward: float, ends_episode: bool) -> None:
        if self._low <= reward <= self._high or not np.isfinite(reward):  # `Rollout` refuses NaN
            return
        is_code = validation.can_be_reward_code(reward, ends_episode) and validation.is_code(
            np.array(reward, np.float64), validation.UNBOUNDED, Interval(self._low, self._high)
        )
        if is_code:
            raise ValueError(
                f"reward is {reward:.10g}, a no-data code outside the range of the earlier rewards. The step is not "
                "recorded yet: call observe again with the real reward, or call abandon() to drop the episode. Write a "
                "real penalty as another number, such as -10000 for -9999"
            )
        self._low, self._high = min(self._low, reward), max(self._high, reward)


class AutoresetDetector:
    """Recognizes the extra steps of Gymnasium's next-step autoreset.

    After an episode ends, such an environment ignores one action, and returns the initial observation with reward 0
    and no flags. A candidate is a first step with that outcome, taken on the previous episode's final observation.
    """

    def __init__(self) -> None:
        self._first_rows: Tensor | None = None  # of the current episode
        self._final_rows: Tensor | None = None  # of the previous episode, until the next step
        self._is_possible = True  # False once a step on a final observation was not a candidate
        self._is_candidate_episode = False  # whether the current episode began with a candidate
        self._overran = False  # whether the previous step reached the horizon without a flag in such an episode
        self._zero_count = self._candidate_count = self._step_count = 0

    def is_reset_step(self, rows: Tensor, step: int, reward: float, has_flag: bool) -> bool:
        """Returns whether the step on `rows` is a candidate, in a run where no other step has had reward 0.

        Raises ValueError if an earlier candidate turns out to have moved the episode's end beyond the horizon.
        """
        if step:
            return False
        if self._overran and has_flag:
            raise ValueError(
                "the environment appears to autoreset: an episode began on the previous one's final observation with "
                "reward 0, and ended one step after the horizon. Call abandon(). After each terminated or truncated "
                "step, call env.reset(), or env.step without act and observe, and pass that observation to act"
            )
        has_evidence = self._step_count >= CONFIG.min_nonzero_rewards * (self._candidate_count + 1)
        return has_evidence and not self._zero_count and self._is_candidate(rows, reward, has_flag)

    def _is_candidate(self, rows: Tensor, reward: float, has_flag: bool) -> bool:
        return self._is_possible and reward == 0 and not has_flag and self._is_final(rows)

    def _is_final(self, rows: Tensor) -> bool:
        return self._final_rows is not None and torch.equal(rows, self._final_rows)

    def record_step(
        self, rows: Tensor, step: int, reward: float, next_rows: Tensor, has_flag: bool, is_over: bool
    ) -> None:
        if step == 0:
            self._is_candidate_episode = self._is_candidate(rows, reward, has_flag)
            self._is_possible &= self._is_candidate_episode or not self._is_final(rows)
            self._candidate_count += self._is_candidate_episode
            self._first_rows = rows
        if step or not self._is_candidate_episode:
            self._step_count += 1
            self._zero_count += reward == 0
        self._overran = self._is_candidate_episode and is_over and not has_flag
        # If an episode ends on its own initial observation, a reset would not change the observation.
        is_distinct = has_flag and self._first_rows is not None and not torch.equal(next_rows, self._first_rows)
        self._final_rows = next_rows if is_distinct else None

    def discard_episode(self) -> None:
        self._final_rows, self._overran = None, False
