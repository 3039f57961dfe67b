"""Stateful policies with opaque objects, whose state is rebuilt by resetting and replaying the episode."""

import copy
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from torch_ami.policies.adapters.base import MAX_HISTORY_LENGTH, Arguments, Handover, Usage
from torch_ami.policies.adapters.detection import WARMUP_CALL_COUNT, is_check_due
from torch_ami.policies.adapters.probes import is_same_action
from torch_ami.policies.adapters.swapped import SwappedPolicy, SwappedState
from torch_ami.policies.adapters.variables import get_record

_SCRATCH = Usage(is_live=False, episode_count=1)


@dataclass
class ReplayedState:
    visible: SwappedState
    handover: Handover | None = None
    history: deque[Arguments] = field(default_factory=lambda: deque(maxlen=MAX_HISTORY_LENGTH))
    token: object = field(default_factory=object)


class ReplayedPolicy:
    """Wraps a `SwappedPolicy` whose `reset()` covers its opaque objects. Those hold one episode's state at a time.

    Replay is needed only where episodes interleave: in `predict` with several environments, or after an evaluation
    during live use. It is mostly skipped for a policy whose actions do not depend on interleaving.
    """

    def __init__(self, inner: SwappedPolicy) -> None:
        self.inner = inner
        self._records = [(instance, get_record(instance)) for instance in inner.opaque_objects]
        self._interruption_count = 0
        self._needs_replay = False

    def get_initial_state(self, usage: Usage) -> ReplayedState:
        return ReplayedState(self.inner.get_initial_state(usage))

    def reset_state(self, state: ReplayedState, arguments: Arguments, handover: Handover | None) -> ReplayedState:
        state = ReplayedState(state.visible, copy.deepcopy(handover))
        with self.inner.record.lock:
            self._claim_objects(state)
            self.inner.reset_state(state.visible, arguments, handover)
        return state

    def select_action(self, state: ReplayedState, arguments: Arguments) -> tuple[Any, ReplayedState]:
        with self.inner.record.lock:
            if self._claim_objects(state):
                self._restore_objects(state, arguments)
            state.history.append(copy.deepcopy(arguments))
            return self.inner.select_action(state.visible, arguments)[0], state

    def _claim_objects(self, state: ReplayedState) -> bool:
        """Records `state` as the last user of the opaque objects. Returns whether the last user was another one."""
        was_interrupted = any(record.last_state is not state.token for _, record in self._records)
        for _, record in self._records:
            record.last_state = state.token
        return was_interrupted

    def _restore_objects(self, state: ReplayedState, arguments: Arguments) -> None:
        self._interruption_count += 1
        if not self._needs_replay:
            if not is_check_due(self._interruption_count) and not is_check_due(len(state.history)):
                return
            calls = [*state.history, arguments][-WARMUP_CALL_COUNT:]
            alone, interleaved = (self._replay_calls(calls, state.handover, arguments, count) for count in (1, 2))
            self._needs_replay = not all(map(is_same_action, alone, interleaved, strict=True))
        self._replay_calls(list(state.history), state.handover, arguments, 1)

    def _replay_calls(
        self, calls: list[Arguments], handover: Handover | None, next_arguments: Arguments, episode_count: int
    ) -> list[Any]:
        """Runs `calls` in `episode_count` interleaved scratch episodes. Returns the actions of the last episode."""
        states = [self.inner.get_initial_state(_SCRATCH) for _ in range(episode_count)]
        for state in states:
            self.inner.reset_state(state, next_arguments, copy.deepcopy(handover))
        return [[self.inner.select_action(state, copy.deepcopy(call))[0] for state in states][-1] for call in calls]

    def __deepcopy__(self, memo: dict[int, Any]) -> ReplayedPolicy:
        """Shares the records, since a copy of an opaque object may share its state with the original."""
        duplicate = ReplayedPolicy(copy.deepcopy(self.inner, memo))
        duplicate._records = self._records
        return duplicate

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplayedPolicy, (self.inner,)
