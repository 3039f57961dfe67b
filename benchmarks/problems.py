"""Policy selection alone, on synthetic returns with known means. Run it for the error rates in docs/verdict.md."""

import argparse
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torch_ami.selection.config import SelectionConfig
from torch_ami.selection.procedure import Procedure
from torch_ami.selection.record import LEARNER, Outcomes, Record
from torch_ami.selection.summary import summarize_selection

SETTINGS = ("paired", "unpaired", "live")
BATCH = 16


class Policy(NamedTuple):
    mean: float
    noise: Callable[[np.random.Generator], float]  # with mean 0


def gauss(mean, spread=1.0):
    return Policy(mean, lambda rng: spread * rng.normal())


def coin(chance, size=1.0, otherwise=0.0):
    """Pays `size` with this chance."""
    mean = chance * size + (1 - chance) * otherwise
    return Policy(mean, lambda rng: (size if rng.random() < chance else otherwise) - mean)


def skewed(mean):
    return Policy(mean, lambda rng: np.exp(0.5) - rng.lognormal())


class Problem(NamedTuple):
    bases: list[Policy]
    learned: Policy  # the learner's first candidate. Its second equals the worst base policy
    episodes: int
    tolerance: float  # returning a policy this far below the best is no error
    initial_std: float = 0.0  # of the initial state's contribution to every policy's return


PROBLEMS = {
    "clear gain": Problem([gauss(0), gauss(-3)], gauss(10), 150, 0.1),
    "small gain": Problem([gauss(0), gauss(-1)], gauss(1), 500, 0.1),
    "gain, varied initial states": Problem([gauss(0), gauss(-4), gauss(-8)], gauss(6), 500, 0.1, initial_std=3),
    "0/1 gain": Problem([coin(0.05), coin(0.1)], coin(0.7), 500, 0.1),
    "no gain": Problem([gauss(0), gauss(0)], gauss(0), 300, 0.1),
    "skewed, no gain": Problem([gauss(0, 0.3), gauss(-1)], skewed(0), 300, 0.1),
    "learned policy is worse": Problem([gauss(0), gauss(-1)], gauss(-0.5), 300, 0.1),
    "learned policy crashes": Problem([gauss(1, 0.1), gauss(0, 0.1)], coin(0.04, -100, 2), 600, 0.1),
    "base crashes": Problem([coin(0.05, -100, 1), gauss(0.9, 0)], gauss(0.5, 0.1), 1000, 0.1),
    "base has rare gains": Problem([gauss(0.5, 0), coin(0.05, 100)], gauss(0.6, 0.1), 1500, 0.1),
    "close bases": Problem([gauss(0), gauss(0.5)], gauss(0), 400, 0.1),
    "crowd": Problem([gauss(k == 7) for k in range(16)], gauss(0), 600, 0.1),
}


def get_policy(problem, candidate):
    count = len(problem.bases)
    if 0 <= candidate < count:
        return problem.bases[candidate]
    is_second_snapshot = candidate != LEARNER and (candidate - count) % 2
    return min(problem.bases, key=lambda base: base.mean) if is_second_snapshot else problem.learned


def run_procedure(problem, setting, seed, episodes=None, config=SelectionConfig()):  # noqa: B008 (frozen)
    """Simulates a whole run, with episodes of one step. A live one gets twice the episodes."""
    rng, is_live, is_paired = np.random.default_rng(seed), setting == "live", setting == "paired"
    episode_count = (episodes or problem.episodes) * (2 if is_live else 1)
    procedure = Procedure(Record(config, is_paired, True), len(problem.bases), 2, 1, seed, is_live, False)
    initial_states = rng.normal(size=episode_count)

    def simulate_episodes(policies, starts=None):
        states = initial_states[starts] if starts is not None and is_paired else rng.normal(size=len(policies))
        returns = np.array([policy.mean + policy.noise(rng) for policy in policies]) + problem.initial_std * states
        zeros = np.zeros(len(returns))
        return Outcomes(returns, np.ones(len(returns), int), zeros, zeros, states[:, None], zeros[:, None])

    while (left := episode_count - procedure.record.episode_count) > 0:
        capacity, remaining_count = min(BATCH, left), math.inf if is_live else left
        if assignments := procedure.request_episodes(capacity, remaining_count):
            policies = [get_policy(problem, candidate) for candidate, _ in assignments]
            outcomes = simulate_episodes(policies, [start for _, start in assignments])
            procedure.add_evaluation_episodes(outcomes, len(assignments) == left and not is_live)
            continue
        # Most training episodes explore, and a fifth of those are some base policy's.
        count = min(capacity, procedure.count_spare_episodes(remaining_count), 2 + procedure.record.episode_count // 8)
        is_greedy = rng.random(int(count)) < 0.25
        policies = [
            problem.learned if greedy or rng.random() > 0.2 else problem.bases[rng.integers(len(problem.bases))]
            for greedy in is_greedy
        ]
        procedure.add_training_episodes(simulate_episodes(policies), is_greedy)
    return procedure


def count_errors(problem, setting, seeds, config=SelectionConfig()):  # noqa: B008 (frozen)
    """Returns counts over a run for each seed."""
    counts = Counter(dict.fromkeys(["intervals", "covered", "provable", "proven", "false claims"], 0))
    best_base = max(base.mean for base in problem.bases)
    is_provable = problem.learned.mean > best_base + problem.tolerance
    for seed in seeds:
        procedure = run_procedure(problem, setting, seed, config=config)
        summary = summarize_selection(procedure, range(procedure.candidate_count), 0)
        verdict, value = summary.verdict, get_policy(problem, summary.candidate).mean
        baseline = problem.bases[verdict.against]
        counts["runs"] += 1
        counts["worse"] += value < best_base - problem.tolerance
        counts["wrong"] += value < max(best_base, problem.learned.mean) - problem.tolerance
        counts["false best"] += verdict.best_base_shown and sum(b.mean >= baseline.mean for b in problem.bases) > 1
        counts["provable"] += is_provable
        if verdict.pairs:
            counts["intervals"] += 1
            counts["covered"] += verdict.low <= value - baseline.mean <= verdict.high
            counts["false claims"] += verdict.proven and value <= baseline.mean
            counts["proven"] += verdict.proven and is_provable
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    seeds = range(1000, 1000 + parser.parse_args().runs)
    for setting in SETTINGS:
        total = Counter()
        for name, problem in PROBLEMS.items():
            counts = count_errors(problem, setting, seeds)
            total.update(counts)
            print(f"{setting}, {name}:", ", ".join(f"{key} {count}" for key, count in counts.items() if count))
        print(
            f"{setting}, in all:", ", ".join(f"{key} {count}" for key, count in total.items()), end="\n\n", flush=True
        )
