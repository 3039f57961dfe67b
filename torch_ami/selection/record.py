"""The episodes that policy selection has seen, and the estimates that follow from them."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_ami.selection.adjustment import adjust_returns
from torch_ami.selection.config import SelectionConfig
from torch_ami.selection.estimation import Estimates
from torch_ami.selection.tail_risk import TailRisk

EXPLORING, LEARNER = -1, -2  # in place of a candidate: a training episode with exploration, and a greedy one
TRAINING = -1  # in place of a start index


class Outcomes(NamedTuple):
    """N whole episodes."""

    returns: np.ndarray  # (N,)
    lengths: np.ndarray  # (N,)
    penalties: np.ndarray  # (N,) `switch_cost` times the switches
    costs: np.ndarray  # (N,) of the `info` key in `limit`
    initial_features: np.ndarray  # (N, F) of the first observation
    final_features: np.ndarray  # (N, F) of the observation after the last step


class Record:
    """A column for each field of `Outcomes`, and for `candidates`, `starts`, `episodes` and `continues`.

    Candidates are numbered from 0, with the base policies first. Only the latest episodes of each are stored.

    Attributes:
        is_paired: whether evaluation episodes with the same start index have the same initial state.
        is_stationary: whether the initial states keep one distribution. If not, only recent episodes count.
    """

    def __init__(self, config: SelectionConfig, is_paired: bool, is_stationary: bool) -> None:
        self.config = config
        self.is_paired = is_paired
        self.is_stationary = is_stationary
        self.episode_count = 0
        self._replace_columns({})

    def _replace_columns(self, columns: dict[str, np.ndarray]) -> None:
        self.columns = columns
        self._estimates: dict[tuple[bool, ...], Estimates] = {}
        for name in ("adjusted_returns", "tail_risk"):
            vars(self).pop(name, None)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns.get(name, np.empty(0, np.int64))

    def add_episodes(self, outcomes: Outcomes, candidates: np.ndarray, starts: np.ndarray) -> None:
        episodes = self.episode_count + np.arange(len(candidates))
        continues = np.zeros(len(candidates), bool)
        if self.columns and len(candidates) == 1:
            continues[0] = np.array_equal(self["final_features"][-1], outcomes.initial_features[0])
        new = outcomes._asdict() | {"candidates": candidates, "starts": starts}
        new |= {"episodes": episodes, "continues": continues}
        if self.columns:
            new = {name: np.concatenate([self.columns[name], column]) for name, column in new.items()}
        is_stored = _mark_latest(new["candidates"], self.config.max_pair_count)
        self._replace_columns({name: column[is_stored] for name, column in new.items()})
        self.episode_count += len(candidates)

    def mark_unpaired(self) -> None:
        self.is_paired = False
        self._replace_columns(self.columns)

    def assign_learner_episodes(self, candidate: int) -> None:
        """The learner's recent greedy episodes become supporting evidence for `candidate`, which is its snapshot."""
        if self.columns:
            candidates = np.where(self._is_recent_learner, candidate, self["candidates"])
            self._replace_columns(self.columns | {"candidates": candidates})

    @property
    def _is_recent_learner(self) -> np.ndarray:
        """The mask of the greedy episodes in the later half of training that no snapshot has been assigned."""
        is_training = ~self.is_evaluation
        return (self["candidates"] == LEARNER) & (2 * is_training.cumsum() > is_training.sum())

    @property
    def is_evaluation(self) -> np.ndarray:
        return self["starts"] != TRAINING

    @property
    def _blocks(self) -> np.ndarray:
        if self.is_paired:
            return np.where(self.is_evaluation, self["starts"], -1 - self["episodes"])
        return self["episodes"] // self.config.estimation.block_size

    @cached_property
    def adjusted_returns(self) -> np.ndarray:
        if not self.columns:
            return np.empty(0)
        config = self.config.estimation
        is_continuing = not self.is_paired and self["continues"].mean() > config.min_continuation_rate
        final_features = self["final_features"] if is_continuing else None
        return adjust_returns(
            self["returns"], self["candidates"], self._blocks, self["initial_features"], final_features, config
        )

    @cached_property
    def tail_risk(self) -> TailRisk:
        return TailRisk.estimate(self.adjusted_returns, self["candidates"], self.config.estimation.outlier_fence)

    def select_evidence(self, with_training: bool) -> np.ndarray:
        """Returns the mask of the evaluation episodes that count, and `with_training`, of greedy training episodes."""
        candidates = self["candidates"]
        mask = self.is_evaluation
        if with_training:
            mask = mask | (candidates >= 0) | self._is_recent_learner
        if not self.is_stationary:
            is_recent = self["episodes"] >= self.episode_count // 2
            mask = mask & (is_recent | _mark_latest(candidates, self.config.min_pair_count))
        return mask

    def estimate_means(self, with_training: bool = False, with_penalties: bool = True) -> Estimates:
        """Decisions subtract the penalties for switching. Printed returns do not."""
        key = (with_training, with_penalties and bool(self["penalties"].any()))
        if key not in self._estimates:
            mask, returns = (
                self.select_evidence(with_training),
                self.adjusted_returns - with_penalties * self["penalties"],
            )
            self._estimates[key] = Estimates(
                returns[mask], self["candidates"][mask], self._blocks[mask], self.tail_risk, self.config.estimation
            )
        return self._estimates[key]

    def find_pairs(self, candidate: int, baseline: int, first_start: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows of each on the start indexes from `first_start` that both have."""
        own, other = (
            np.flatnonzero((self["candidates"] == each) & (self["starts"] >= first_start))
            for each in (candidate, baseline)
        )
        _, own_indexes, other_indexes = np.intersect1d(self["starts"][own], self["starts"][other], return_indices=True)
        return own[own_indexes], other[other_indexes]

    def find_excess_cost(self, candidate: int, baseline: int) -> tuple[float, float] | None:
        """Returns both mean costs if that of `candidate` is the higher, on shared start indexes or on all episodes."""
        every = (self["candidates"] == candidate, self["candidates"] == baseline)
        for rows in (self.find_pairs(candidate, baseline), every):
            own, other = (self["costs"][each] for each in rows)
            if (
                len(own)
                and len(other)
                and own.mean() > other.mean()
                and not np.isclose(own.mean(), other.mean(), 1e-9, 0)
            ):
                return float(own.mean()), float(other.mean())
        return None

    def state_dict(self) -> dict[str, Any]:
        columns = {name: torch.from_numpy(column.copy()) for name, column in self.columns.items()}
        return {"columns": columns, "episode_count": self.episode_count, "paired": self.is_paired}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._replace_columns({name: column.numpy() for name, column in state["columns"].items()})
        self.episode_count = state["episode_count"]
        self.is_paired = state["paired"] and self.is_paired


def _mark_latest(candidates: np.ndarray, count: int) -> np.ndarray:
    """Returns the mask (N,) of each candidate's last `count` rows."""
    order = np.argsort(candidates, kind="stable")
    mask = np.empty(len(order), bool)
    mask[order] = np.searchsorted(candidates[order], candidates[order], "right") - np.arange(len(order)) <= count
    return mask
