"""Reads the winner off a format-1 race. That format saved the returns, but not who had won."""

import math
from typing import Any

import numpy as np

from torch_ami.core.stats import margin

_LIKELY, _CLEAR, _SETTLED = 0.85, 0.95, 0.975  # format 1's confidence levels
_ENOUGH_PAIRS = 8  # for a bare lead to count

type Returns = list[float]  # by start; NaN for a truncated episode


def winners(auto: dict[str, Any], bases: int) -> tuple[int, int | None]:
    """The best base policy, and the rule that was handed back in its place, if any. Rules follow the bases."""
    returns: list[Returns] = auto["race"]["returns"]
    base = bases - 1
    for other in reversed(range(base)):
        if _overtakes(returns[other], returns[base]):
            base = other
    if not auto["rules"]:
        return base, None
    rule, *others = [len(returns) - 1, len(returns) - 2, *([auto["champion"]] if auto["champion"] else [])]
    for other in others:
        if len(returns[rule]) < 2 <= len(returns[other]) or _beats(returns[other], returns[rule], _SETTLED):
            rule = other
    lead_up = auto["lead_ups"][rule - bases]
    kept_up = len(lead_up) > len(returns[base]) and not _outscores(returns[base], lead_up)
    bare_lead_counts = kept_up and len(_differences(returns[rule], returns[base])) >= _ENOUGH_PAIRS
    return base, rule if _beats(returns[rule], returns[base], 0.5 if bare_lead_counts else _CLEAR) else None


def _differences(a: Returns, b: Returns) -> np.ndarray:
    ours, theirs = np.array(a[: len(b)]), np.array(b[: len(a)])
    differences = np.where(np.isclose(ours, theirs, rtol=1e-9, atol=0), 0.0, ours - theirs)
    return differences[~np.isnan(differences)]


def _beats(a: Returns, b: Returns, confidence: float) -> bool:
    differences = _differences(a, b)
    return len(differences) > 1 and differences.mean() > margin(differences, confidence)


def _outscores(a: Returns, b: Returns) -> bool:
    ours, theirs = (x[~np.isnan(x)] for x in (np.array(a), np.array(b)))
    if min(len(ours), len(theirs)) < 2:
        return False
    return bool(ours.mean() - theirs.mean() > math.hypot(margin(ours, _LIKELY), margin(theirs, _LIKELY)))


def _overtakes(other: Returns, leader: Returns) -> bool:
    differences = _differences(other, leader)
    if not len(differences):
        return len(other) > len(leader)
    if 2 * len(other) < len(leader):
        return _beats(other, leader, _CLEAR)
    if 2 * len(leader) < len(other):
        return not _beats(leader, other, _CLEAR)
    return bool(differences.mean() >= 0)
