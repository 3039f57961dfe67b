"""Tests three claims: how regret grows, what happens when the starts move, and the cost of a small gap."""

import argparse
from pathlib import Path

import numpy as np
import torch
from common import IMAGES, band, generator, header, row, save, train
from matplotlib.figure import Figure

import torch_ami as ami


def growth(seeds, folder):
    """The exponent of regret against max-following, from 20,000 to 2,000,000 episodes."""
    header("setting", "regret at 20,000", "at 2,000,000", "exponent")
    cases = {"no noise": (0, None), "noise 0.3": (0.3, None), "adaptive adversary": (0, ami.AdaptiveAdversary())}
    for name, (noise, adversary) in cases.items():
        env, policies = ami.LQR.paper(noise)
        curves = []
        for seed in range(seeds * (4 if noise else 1)):  # the returns' own noise is about as large as the regret
            learner = ami.AMI(ami.EnumeratedOracle(env.value_class(policies)))
            result = train(env, policies, learner, 2_000_000, adversary=adversary, seed=seed)
            curves.append(result.regret("max_following_estimate" if noise else "max_following")[[19_999, -1]])
        early, late = np.mean(curves, 0)
        row(name, f"{early:,.0f}", f"{late:,.0f}", f"{np.log(late / early) / np.log(100):.2f}")


def region(*spreads):
    return lambda count, source: torch.randn(count, 4, generator=source) * torch.tensor(spreads)


def shift(seeds, folder, before=20_000, after=40_000):
    """Starts move from the first two coordinates to the last two."""
    env, policies = ami.LQR.paper()
    first, second = region(1, 1, 0.1, 0.1), region(0.1, 0.1, 1, 1)
    learners = {
        "MaxIteration": lambda: ami.MaxIteration(ami.NeuralOracle(), episodes=before // 2),
        "AMI": lambda: ami.AMI(ami.NeuralOracle()),
    }
    figure, totals = Figure(figsize=(7.5, 3.6), layout="constrained"), {}
    axes, window = figure.subplots(), 500
    header("method", "regret an episode just before the move", "regret after the move", "an episode at the end")
    for name, make in learners.items():
        adversary = ami.ShiftingDistribution({0: first, before: second})
        runs = [train(env, policies, make(), before + after, adversary=adversary, seed=seed) for seed in range(seeds)]
        regrets = np.array([np.diff(run.regret(), prepend=0) for run in runs])
        band(axes, np.arange(window / 2, before + after, window), regrets.reshape(seeds, -1, window).mean(2), name)
        totals[name] = regrets[:, before:].sum(1).mean()
        just_before, at_end = regrets[:, before - 2000 : before].mean(), regrets[:, -2000:].mean()
        row(name, f"{just_before:.3f}", f"{totals[name]:,.0f}", f"{at_end:.3f}")
    print(f"AMI's regret after the move is {totals['AMI'] / totals['MaxIteration']:.3f} of MaxIteration's")
    axes.axvline(before, color="0.4", linestyle=":", label="the starts move")
    axes.set(xlabel="episode", ylabel="regret an episode", title="When the starts move, AMI learns again", ylim=0)
    axes.legend(loc="upper right")
    save(figure, folder, "shift.png")


def episodes_to_the_leaf(gap, seed):
    """The first of a growing series of budgets from which the policy reaches the 3/4 leaf three times running."""
    env = ami.LowerBoundTree(3, 3, gap, seed)
    trainer = ami.Trainer(env, env.policies, ami.AMI(ami.TableOracle(), exploration=0.5), seed=seed, progress=False)
    exact, root, budgets, streak = env.exact(env.policies), env.sample_starts(1, generator(0)), [100], 0
    while budgets[-1] < 2e7:
        policy = trainer.run(budgets[-1]).policy
        streak = streak + 1 if exact.follow(root, policy.choose, generator(0)) == 0.75 else 0
        if streak == 3:
            return budgets[-3]
        budgets.append(int(budgets[-1] * 1.5))
    raise SystemExit(f"the leaf was not found at gap {gap}, seed {seed}")


def tree(seeds, folder):
    gaps = 1 / np.array([16, 24, 48, 96, 192])
    needed = np.array([[episodes_to_the_leaf(gap, seed) for gap in gaps] for seed in range(4 * seeds)])
    typical = np.exp(np.log(needed).mean(0))
    header("gap", "1/β²", "episodes (geometric mean)")
    for gap, count in zip(gaps, typical, strict=True):
        row(f"1/{1 / gap:.0f}", f"{4 / gap**2:,.0f}", f"{count:,.0f}")
    print(f"episodes grow as gap^{np.polyfit(np.log(gaps), np.log(typical), 1)[0]:.2f}")
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.loglog(gaps, needed.T, ".", color="C0", alpha=0.3)
    axes.loglog(gaps, typical, "o-", label="AMI, geometric mean of the seeds")
    axes.loglog(gaps, 4 / gaps**2, "k--", label="1/β², with β = gap/2")
    axes.set_xticks(gaps, [f"1/{1 / gap:.0f}" for gap in gaps])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="gap", ylabel="episodes to find the 3/4 leaf", title="The lower-bound tree, K = 3, H = 3")
    axes.legend()
    save(figure, folder, "tree.png")


if __name__ == "__main__":
    claims = {"growth": growth, "shift": shift, "tree": tree}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("claims", nargs="*", metavar="CLAIM", help=", ".join(claims))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=IMAGES)
    args = parser.parse_args()
    for claim in args.claims or claims:
        claims[claim](args.seeds, args.out)
