"""AMI's defaults on random LQR problems, whose policies differ widely, against Algorithm 1 at the paper's constants."""

import argparse

import numpy as np
from common import generator, header, row, train

import torch_ami as ami

EPISODES, NOISE = 20_000, 0.3


def problem(seed, noise):
    """From 3 to 7 states and policies, and 4 to 12 steps. Each policy pushes along one direction."""
    rng = np.random.default_rng(seed)
    states, actions, count, horizon = (int(rng.integers(*ends)) for ends in ((3, 8), (2, 4), (3, 8), (4, 13)))
    A, B = 0.85 * np.eye(states) + 0.08 * rng.normal(size=(states, states)), rng.normal(size=(states, actions)) / 2
    gains = [0.7 * np.outer(u, B @ u) @ A / np.sum((B @ u) ** 2) for u in rng.normal(size=(count, actions))]
    return ami.LQR(A, B, 30 * np.diag(rng.uniform(0.5, 2, states)), 3 * np.eye(actions), horizon, noise), gains


def regret_and_closure(env, gains, learner):
    """Closure is how far the final policy gets from each start's best base policy (0) to max-following (1)."""
    result, exact, starts = (
        train(env, gains, learner, EPISODES),
        env.exact(gains),
        env.sample_starts(50_000, generator(9)),
    )
    floor, ceiling = exact.values(starts, 0).amax(1).mean(), ami.max_following(exact, starts, generator(0)).mean()
    reached = exact.follow(starts, result.policy.choose, generator(0)).mean()
    regret = result.regret("max_following_estimate" if exact.sampled else "max_following")[-1]
    return regret, float((reached - floor) / (ceiling - floor))


def compare(seed, noise):
    """For the enumerated and the neural oracle: regret as a part of Algorithm 1's, and closure."""
    env, gains = problem(seed, noise)
    members = env.value_class(gains)
    # In batches, as one episode at a time would take minutes.
    printed = ami.AMI(ami.EnumeratedOracle(members, eta=0.01), exploration=0.1, suffix=False, uniform=True, batch=10)
    plain, _ = regret_and_closure(env, gains, printed)
    found = [
        regret_and_closure(env, gains, ami.AMI(own)) for own in (ami.EnumeratedOracle(members), ami.NeuralOracle())
    ]
    return [(regret / plain, closure) for regret, closure in found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=10)
    seeds = range(500, 500 + parser.parse_args().problems)
    header("Noise", "Oracle", "Regret, of Algorithm 1's: median", "Worst", "Closure: median", "Worst")
    for noise in (0.0, NOISE):
        ratios, closures = np.transpose([compare(seed, noise) for seed in seeds], (2, 1, 0))
        for name, ratio, closure in zip(("enumerated", "neural"), ratios, closures, strict=True):
            row(
                f"{noise:g}",
                name,
                *(f"{x:.3f}" for x in (np.median(ratio), ratio.max(), np.median(closure), closure.min())),
            )
