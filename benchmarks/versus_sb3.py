"""Compares `fit` with training Stable-Baselines3 to pick among the same base policies."""

import argparse
from functools import partial

import gymnasium as gym
import numpy as np
from common import header, row, timed
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tasks import TASKS

import torch_ami as ami

EPISODES, SEED = 100, 12345  # of the evaluation
TIMED_STEPS = 8192


class Switch(gym.Wrapper):
    """A task whose action is the index of the base policy that acts."""

    def __init__(self, task):
        super().__init__(task.make_env())
        self.bases, self.action_space = list(task.policies.values()), gym.spaces.Discrete(len(task.policies))

    def reset(self, **options):
        self.seen, info = self.env.reset(**options)
        return self.seen, info

    def step(self, action):
        self.seen, *rest = self.env.step(self.bases[action](np.array([self.seen]))[0])
        return self.seen, *rest


def ours(task, seeds):
    """The best base policy's mean; then by seed: mean return, and whether it is clearly lower."""
    policies = {name: ami.batched(policy) for name, policy in task.policies.items()}
    fit = partial(ami.fit, task.make_env, policies, task.budget, progress=False)
    fitted = {f"seed {seed}": fit(seed=seed).policy for seed in range(seeds)}
    found = ami.evaluate(task.make_env, policies | fitted, EPISODES, seed=SEED)
    means, below = np.transpose([(found[x].mean, found[x].difference < -found[x].difference_interval) for x in fitted])
    return found[found.best_base].mean, means, below


def trained(task, algorithm, seed, steps):
    env = DummyVecEnv([lambda: Switch(task)] * (8 if algorithm is PPO else 1))
    is_image = len(env.observation_space.shape) == 3
    if isinstance(env.observation_space, gym.spaces.Box) and not is_image:
        env = VecNormalize(env, norm_reward=algorithm is PPO)
    tuned = {"learning_rate": 1e-3, "batch_size": 128, "target_update_interval": 250, "n_steps": 3}
    options = {"n_steps": 256} if algorithm is PPO else {**tuned, "exploration_fraction": 0.25}
    if is_image and algorithm is DQN:  # its own settings are for images, but its replay would not fit in memory
        options = {"buffer_size": steps, "n_steps": 3, "target_update_interval": 250}
    return algorithm("CnnPolicy" if is_image else "MlpPolicy", env, seed=seed, device="cpu", **options).learn(steps)


def theirs(task, algorithm, seed, multiple):
    """Mean return after that many times our steps."""
    model = trained(task, algorithm, seed, multiple * task.budget)
    return ami.evaluate(lambda: Switch(task), {"sb3": model}, EPISODES, seed=SEED)["sb3"].mean


def with_worst(means):
    return f"{np.mean(means):.4g} ({min(means):.4g})"


def returns(names, seeds, multiple):
    header("Task", "Steps", "Best base", "`fit`", "Below base", f"PPO, {multiple}× steps", f"DQN, {multiple}× steps")
    for name in names:
        task = TASKS[name]
        base, means, below = ours(task, seeds)
        rivals = [[theirs(task, kind, seed, multiple) for seed in range(seeds)] for kind in (PPO, DQN) if multiple]
        own = (f"{base:.4g}", with_worst(means), f"{below.sum():.0f} of {seeds}")
        row(name, f"{task.budget:,}", *own, *map(with_worst, rivals))


def speeds(names):
    """Ours over the whole budget. SB3's pace is steady, so it runs only `TIMED_STEPS`."""
    header("Task", "`fit`, steps a second", "PPO", "DQN", "Of the faster")
    for name in names:
        task = TASKS[name]
        policies = {name: ami.batched(policy) for name, policy in task.policies.items()}
        trained(task, DQN, 0, 200)  # the first optimiser imports much
        own = task.budget / timed(partial(ami.fit, task.make_env, policies, task.budget, progress=False))
        rivals = [TIMED_STEPS / timed(partial(trained, task, kind, 0, TIMED_STEPS)) for kind in (PPO, DQN)]
        row(name, *(f"{speed:,.0f}" for speed in (own, *rivals)), f"{own / max(rivals):.1f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--multiple", type=int, default=4, help="of our steps, that SB3 gets. 0 leaves it out")
    parser.add_argument("--speed", action="store_true", help="compare steps a second, not returns")
    args = parser.parse_args()
    if args.speed:
        speeds(args.tasks or TASKS)
    else:
        returns(args.tasks or TASKS, args.seeds, args.multiple)
