"""What `skip_missing` does with incomplete rows, which are sorted by episode and time.

Sensors often fail when the system does. Skipping those rows would delete the failures from the logs.
"""

import numpy as np

from torch_ami.logs.validation import CONFIG


def find_events(is_complete: np.ndarray, rewards: np.ndarray, terminates: np.ndarray) -> np.ndarray:
    """Returns the mask (rows,) of the terminations, and of the rewards outside the range of the complete rows."""
    known_rewards = rewards[is_complete]
    return terminates | (rewards < known_rewards.min()) | (rewards > known_rewards.max())


def select_steps(is_complete: np.ndarray, has_reward: np.ndarray, is_event: np.ndarray) -> np.ndarray:
    """Returns the mask (rows,) of the rows to keep as steps: those with a reward, except in an outage without events.

    An outage is a run of more than `max_imputed_rows` incomplete rows. Holding a value for so long would teach the
    dynamics model that actions have no effect.
    """
    runs = is_complete.cumsum()
    run_lengths, event_counts = (np.bincount(runs, mask & ~is_complete)[runs] for mask in (has_reward, is_event))
    return is_complete | (has_reward & ((run_lengths <= CONFIG.max_imputed_rows) | (event_counts > 0)))


def fill_within_episodes(values: np.ndarray, begins_episode: np.ndarray) -> None:
    """Replaces each NaN in `values` (rows, D), in place, with its episode's previous value, or else its next one."""
    _fill_forward(values, begins_episode)
    _fill_forward(values[::-1], np.roll(begins_episode, -1)[::-1])


def _fill_forward(values: np.ndarray, begins_episode: np.ndarray) -> None:
    for column in values.T:
        is_source = ~np.isnan(column) | begins_episode
        column[:] = column[np.maximum.accumulate(np.where(is_source, np.arange(len(column)), 0))]
