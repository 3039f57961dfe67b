"""The order of a data frame's rows, the gaps between them, and where its episodes terminate."""

from collections.abc import Hashable

import numpy as np
from scipy.special import bdtrc

from torch_ami.logs.columns import ColumnReader
from torch_ami.logs.validation import CONFIG, convert_flags

_JITTER = 1.5  # the maximum ratio of an interval to the median interval, or the reverse. A longer interval is a gap


class Timeline:
    """Sorts the rows by episode and time. Every array is (rows,), in that order.

    Attributes:
        order: each row's position in the frame.
        episodes: each row's episode index.
        is_last: whether the row is the last of its episode.
        elapsed: the number of steps since the previous row, or 0 where the step index restarts.
    """

    def __init__(self, reader: ColumnReader, time: Hashable, episode: Hashable | None, numbers: np.ndarray) -> None:
        """`numbers` (rows, columns) holds the frame's other values in its own order, to recognize duplicate rows."""
        self._reader, self._time, self._has_episodes = reader, time, episode is not None
        episodes = np.zeros(reader.row_count, np.int64)
        if episode is not None:
            episodes = reader.read_labels(episode, lambda text: " ".join(text.split()))[1]
            reader.check_complete(episode, episodes < 0)
        times = reader.read_times(time)
        self.order = np.lexsort((times, episodes))
        self.episodes = episodes[self.order]
        self.is_last = np.diff(self.episodes, append=-1) != 0
        self._is_first = np.roll(self.is_last, 1)
        self.elapsed = self._count_steps(np.diff(times[self.order], prepend=0.0), numbers)

    def locate_first(self, mask: np.ndarray, name: Hashable) -> str:
        """Returns the location of column `name` in the first row of `mask`."""
        return self._reader.locate_cell(int(self.order[mask.argmax()]), name)

    def _count_steps(self, intervals: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        has_previous = ~self._is_first
        if not has_previous.any():
            return np.zeros(len(intervals), np.int64)
        if (is_repeated := has_previous & (intervals == 0)).any():
            row = int(is_repeated.argmax())
            advice = "Drop repeated rows: frame.drop_duplicates()"
            if not np.array_equal(numbers[self.order[row - 1]], numbers[self.order[row]], equal_nan=True):
                advice = (
                    f"{self._advise_time_zone()}If the time restarts with each episode, name the column that "
                    "identifies the episode: episode=. Otherwise keep one row for each time"
                )
            raise ValueError(f"{self.locate_first(is_repeated, self._time)} has the time of another row. {advice}")
        periods = intervals / np.quantile(intervals[has_previous], 0.5, method="lower")
        if (is_early := has_previous & (periods < 1 / _JITTER)).any():
            raise ValueError(
                f"{self.locate_first(is_early, self._time)} follows the previous row after {periods[is_early][0]:.2g} "
                f"of the median interval. {self._advise_time_zone()}Steps must be evenly spaced, except for gaps: "
                "resample the frame"
            )
        # Counting the steps of a very long gap would make the default horizon as long.
        is_break = has_previous & (periods > CONFIG.max_gap_ratio * np.bincount(self.episodes).max())
        restarts = self._is_first | is_break
        if (is_isolated := restarts & np.roll(restarts, -1) & ~(self._is_first & self.is_last)).any():
            row = int(is_isolated.argmax())
            raise ValueError(
                f"{self.locate_first(is_isolated, self._time)} has a time that is "
                f"{periods[row if is_break[row] else row + 1]:,.0f} steps from the nearest other row's. Correct that "
                "timestamp, or delete the row"
            )
        return np.where(restarts, 0, periods.round()).astype(np.int64)

    def _advise_time_zone(self) -> str:
        if not self._reader.is_local_time(self._time):
            return ""
        return (
            "If the clocks went back for daylight saving time, set the time zone: "
            f'frame[{self._time!r}].dt.tz_localize("Europe/Berlin", ambiguous="infer"). '
        )

    def find_terminal_rows(self, terminated: Hashable | bool | None, is_blank: np.ndarray) -> np.ndarray:
        """Returns the mask of the last rows of terminated episodes. `is_blank` marks rows without action and reward."""
        lengths = np.bincount(self.episodes, self.elapsed)
        if terminated is None:
            if len(np.unique(lengths)) > 1:
                raise ValueError(
                    "the episodes differ in length, so say how they ended: terminated=True if each reached its end, as "
                    "by a goal or a failure, terminated=False if they were only cut off, or the column that tells"
                )
            return np.zeros_like(self.is_last)
        if isinstance(terminated, bool | np.bool_):
            return self.is_last & terminated
        numbers = self._reader.read_scalars(terminated)[self.order]
        flags = convert_flags(np.nan_to_num(numbers), self._reader.make_locator([terminated], self.order))
        # If a row holds only the final observation, the flag may be on that row, on the previous one, or on both.
        precedes_blank = np.roll(is_blank & (self.elapsed == 1), -1)
        is_terminal = (flags & ~precedes_blank) | np.roll(flags & precedes_blank, 1)
        self._check_not_latched(flags[~is_blank], ~is_blank, terminated)

        is_unknown = np.isnan(numbers) & ~is_blank & ~(precedes_blank & ~np.isnan(np.roll(numbers, -1)))
        if self._has_episodes:  # only an episode that is shorter than the longest is likely to have terminated
            is_unknown &= (self.is_last | (precedes_blank & np.roll(self.is_last, -1))) & (
                lengths[self.episodes] < lengths.max()
            )
        if is_unknown.any() and (numbers == 0).any():  # a column without any False marks only the terminations
            raise ValueError(
                f"{self.locate_first(is_unknown, terminated)} is missing, and the episode may have terminated there. "
                f"Fill it in. If none did: frame[{terminated!r}].fillna(False)"
            )
        return is_terminal

    def _check_not_latched(self, flags: np.ndarray, is_step: np.ndarray, name: Hashable) -> None:
        """Raises ValueError if `flags`, one for each row in `is_step`, stay set after a termination.

        Consecutive flags may also be one-step episodes. They count as latched if they end an episode of the `episode`
        column, or if at least half of all flags follow another, which a binomial test finds not to be chance.
        """
        episodes = self.episodes[is_step]
        is_repeat = flags & np.roll(flags, 1) & (np.diff(episodes, prepend=-1) == 0)
        if not is_repeat.any():
            return
        repeat_count, flag_count = int(is_repeat.sum()), int(flags.sum())
        p_value = bdtrc(repeat_count - 1, flag_count, flags.mean())
        is_clustered = 2 * repeat_count >= flag_count and p_value < CONFIG.significance_level
        ends_episode = self._has_episodes and (is_repeat & (np.diff(episodes, append=-1) != 0)).any()
        if is_clustered or ends_episode:
            location = self._reader.locate_cell(int(self.order[is_step][is_repeat.argmax()]), name)
            flag = f"frame[{name!r}].astype(bool)"
            raise ValueError(
                f"{location} is still set after the previous row terminated the episode. If the flag is latched, "
                f"delete the rows after each termination: frame[~({flag} & {flag}.shift(fill_value=False))]. If these "
                "are one-step episodes, give each its own value in the column episode="
            )
