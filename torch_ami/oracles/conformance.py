"""Checks that every oracle must pass, users' own included."""

import copy
import io
from collections.abc import Callable

import torch
from torch import Tensor

from torch_ami.core.process import borrowed
from torch_ami.core.spec import Spec
from torch_ami.oracles.base import Oracle, Samples
from torch_ami.oracles.classes import QuadraticClass

_HORIZON, _POLICIES, _LEVELS = 3, 2, 3


def conformance_class() -> QuadraticClass:
    """The true values in `check_oracle`'s problem, with V[h, k] at index 2h + k."""
    ranks = torch.arange(_HORIZON * _POLICIES).double()
    matrices = torch.diag_embed(torch.stack([ranks.cos(), ranks.sin()], 1))
    return QuadraticClass(matrices, ranks - 2)


def check_oracle(make: Callable[[], Oracle], *, discrete: bool = False) -> None:
    """Raises AssertionError, with the rule that was broken, unless the oracles from `make()` keep the protocol.

    The problem has a horizon of 3, 2 policies, and rows of two numbers from {0, 1, 2}, which are declared
    as categories if `discrete`. Its values are `conformance_class()`: quadratics, which the oracle must be
    able to represent, and must learn to within 1% of their variance.
    """
    if not callable(make):
        raise TypeError("make must be the oracle's class, or a function that makes a new one")
    spec, truth = Spec(_HORIZON, ("a", "b"), (_LEVELS if discrete else 0,) * 2), conformance_class()
    grid = torch.cartesian_prod(*[torch.arange(_LEVELS).float()] * 2)
    target = truth(grid).view(len(grid), _HORIZON, _POLICIES).transpose(0, 1)

    def started(oracle: Oracle) -> tuple[Oracle, torch.Generator]:
        generator = torch.Generator().manual_seed(0)
        oracle.setup(spec, generator)
        return oracle, generator

    def train(oracle: Oracle, generator: torch.Generator, rounds: range, size: int = 256) -> Tensor:
        for number in rounds:
            generator.manual_seed(number)
            row, step, k = (torch.randint(n, (size,), generator=generator) for n in (len(grid), _HORIZON, _POLICIES))
            samples = Samples(grid[row], step, k, target[step, row, k])
            given = copy.deepcopy(samples)
            oracle.update(given)
            _require(all(map(torch.equal, samples, given, strict=True)), "update must leave the samples as they are")
        return predictions(oracle)

    def predictions(oracle: Oracle) -> Tensor:
        rows = grid.clone()
        values = torch.stack([oracle.predict(rows, step) for step in range(_HORIZON)]).double()
        _require(values.shape == target.shape, f"predict must give (N, K) values, got {tuple(values.shape[1:])}")
        _require(bool(values.isfinite().all()), "predict must give finite values, even before any update")
        _require(torch.equal(rows, grid), "predict must leave the observations as they are")
        return values

    with borrowed(), torch.no_grad():
        oracle, generator = started(make())
        untrained = predictions(oracle)
        early = train(oracle, generator, range(1), size=1)
        twin = train(*started(make()), range(1), size=1)
        _require(torch.equal(early, twin), "all randomness must come from the generator given to setup")
        _require(torch.equal(early, predictions(oracle)), "predict must change nothing")

        middle, frozen, file = train(oracle, generator, range(1, 3)), copy.deepcopy(oracle), io.BytesIO()
        torch.save(oracle.state_dict(), file)
        file.seek(0)
        code = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
        _require(not code, f"state_dict must hold only tensors and plain data, not {code}")
        restored, own_generator = started(make())
        restored.load_state_dict(torch.load(file, weights_only=True))
        _require(torch.equal(middle, predictions(restored)), "load_state_dict must restore the predictions")
        later = train(oracle, generator, range(3, 5))
        _require(torch.equal(later, train(restored, own_generator, range(3, 5))), "state_dict must hold all state")
        _require(torch.equal(middle, predictions(frozen)), "a deep copy must not change with the original")

        for first in range(5, 400, 5):
            error = float((train(oracle, generator, range(first, first + 5)) - target).square().mean() / target.var())
            if error < 0.01:
                break
        _require(error < 0.01, f"it must learn the values, but {error:.0%} of their variance is left")
        alone = torch.cat([oracle.predict(row[None], 1) for row in grid]).double()
        _require(
            torch.allclose(alone, predictions(oracle)[1], atol=1e-3),
            "a row's values must not depend on the others",
        )
        _require(torch.equal(untrained, predictions(started(oracle)[0])), "setup must start afresh")


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(rule)
