"""Learning from logs, on a live system and under limits: the tables in docs/benchmarks.md."""

import argparse
import time
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from common import header, row
from tasks import PENDULUM, TASKS

import torch_ami as ami

EPISODES, SEED = 100, 12345  # of the evaluation
BUDGETS = (2500, 5000, 10_000, 20_000, 40_000)


def batched(policies):
    return {name: ami.batched(policy) for name, policy in policies.items()}


def mean_return(task, policy):
    return ami.evaluate(task.make_env, {"it": policy}, EPISODES, seed=SEED)["it"].mean


def best_base(task):
    found = ami.evaluate(task.make_env, batched(task.policies), EPISODES, seed=SEED)
    return found.best_base, found[found.best_base].mean


def record(task, seed):
    """The task's budget of steps, in episodes that the base policies play in turn."""
    env, policies, episodes, spent = task.make_env(), list(task.policies.values()), [], 0
    while spent < task.budget:
        policy, steps = policies[len(episodes) % len(policies)], []
        observations = [env.reset(seed=100_000 * seed + len(episodes))[0]]
        while not steps or not any(steps[-1][2:]):
            action = policy(np.array(observations[-1:]))[0]
            observation, *outcome, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *outcome))
        fields = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
        episodes.append({"observations": observations, **dict(fields)})
        spent += len(steps)
    return ami.Logs(episodes, env.observation_space, env.action_space)


def logs_alone(names, seeds):
    header("Task", "Logged steps", "Best base", "Returned", "Worst seed", "Supported", "The rule, if not")
    for name in names:
        task = TASKS[name]
        results = [ami.fit(record(task, seed), batched(task.policies), seed=seed, progress=False) for seed in seeds]
        means = [mean_return(task, result.policy) for result in results]
        bolder = [mean_return(task, result.bolder) for result in results if result.bolder]
        supported = sum(result.rule not in task.policies for result in results)
        figures = (f"{x:.4g}" for x in (best_base(task)[1], np.mean(means), min(means)))
        row(
            name,
            f"{task.budget:,}",
            *figures,
            f"{supported} of {len(seeds)}",
            f"{np.mean(bolder):.4g}" if bolder else "",
        )


def head_start(names, seeds):
    header("Task", "With logs, 2,500 steps", *(f"Without, {steps:,}" for steps in BUDGETS))
    for name in names:
        task = TASKS[name]

        def mean(steps, has_logs, task=task):
            policies, means = batched(task.policies), []
            for seed in seeds:
                logs = record(task, seed) if has_logs else None
                result = ami.fit(task.make_env, policies, steps, logs=logs, seed=seed, progress=False)
                means.append(mean_return(task, result.policy))
            return f"{np.mean(means):.4g}"

        row(name, mean(BUDGETS[0], True), *(mean(steps, False) if steps <= task.budget else "" for steps in BUDGETS))


class LiveRun(NamedTuple):
    result: ami.Result
    longest_act: float  # seconds
    longest_observe: float


def drive(env, policies, steps, seed, **options):
    horizon = env.get_wrapper_attr("_max_episode_steps")
    agent = ami.Online(
        env.observation_space, env.action_space, batched(policies), horizon=horizon, seed=seed, **options
    )
    observation, _ = env.reset(seed=seed)
    longest = np.zeros(2)
    for _ in range(steps):
        before = time.perf_counter()
        action = agent.act(observation)
        acting = time.perf_counter() - before
        observation, reward, terminated, truncated, _ = env.step(action)
        before = time.perf_counter()
        agent.observe(observation, reward, terminated, truncated)
        longest = np.maximum(longest, [acting, time.perf_counter() - before])
        if terminated or truncated:
            observation, _ = env.reset()
    return LiveRun(agent.result(), *longest)


def live(names, seeds):
    header("Task", "Steps", "Best base", "While learning", "At the end", "Longest `act`", "Longest `observe`")
    for name in names:
        task = TASKS[name]
        runs = [drive(task.make_env(), task.policies, task.budget, seed) for seed in seeds]
        during = np.mean([run.result.returns.mean() for run in runs])
        after = np.mean([mean_return(task, run.result.policy) for run in runs])
        times = (f"{1000 * max(run[i] for run in runs):.0f} ms" for i in (1, 2))
        row(name, f"{task.budget:,}", *(f"{x:.4g}" for x in (best_base(task)[1], during, after)), *times)


def trusted(names, seeds, afford=0.1):
    header("Task", "Best base, trusted", "Most lost at any time, of its return", "At the end")
    for name in names:
        task, losses, ends = TASKS[name], [], []
        base, mean = best_base(task)
        for seed in seeds:
            result = drive(task.make_env(), task.policies, task.budget, seed, trusted=base, afford=afford).result
            lost = (mean - result.returns) * (result.episodes["rules"] != list(task.policies).index(base))
            losses.append((lost.cumsum() / np.arange(1, len(lost) + 1)).max() / abs(mean))
            ends.append(mean_return(task, result.policy))
        row(name, f"{mean:.4g}", f"{max(losses):.1%}", f"{np.mean(ends):.4g}")


class Rewired(gym.ActionWrapper):
    """A plant whose gain changes after so many steps."""

    def __init__(self, env, after, gain):
        super().__init__(env)
        self.left, self.gain = after, gain

    def action(self, action):
        self.left -= 1
        return action if self.left >= 0 else self.gain * action


def change(_, seeds, steps=40_000):
    """Pendulum's torque is reversed halfway. Each controller also comes with its sign reversed."""
    policies = PENDULUM | {f"reversed {name}": lambda x, act=act: -act(x) for name, act in PENDULUM.items()}
    header("Seed", "Episodes 81-100", "101-110", "Noticed at", "181-200", "At the end")
    after = TASKS["pendulum"]._replace(make_env=lambda: Rewired(gym.make("Pendulum-v1"), 0, -1))
    for seed in seeds:
        result = drive(Rewired(gym.make("Pendulum-v1"), steps // 2, -1), policies, steps, seed).result
        means = [f"{result.returns[part].mean():.0f}" for part in (slice(80, 100), slice(100, 110), slice(180, 200))]
        row(seed, *means[:2], result.changes, means[2], f"{mean_return(after, result.policy):.0f}")


def limits(names, seeds):
    header("Task", "Best base", "Free", "Switches", "`min_dwell=5`", "Switches", "Rules", "Without `env`")
    for name in names:
        task, figures = TASKS[name], []
        for seed in seeds:
            free, held = (
                ami.fit(
                    task.make_env, batched(task.policies), task.budget, min_dwell=dwell, seed=seed, progress=False
                ).policy
                for dwell in (1, 5)
            )
            policies = {
                "free": free,
                "held": held,
                "rules": ami.explain(free, task.make_env),
                "blind": ami.explain(free),
            }
            found = ami.evaluate(task.make_env, policies, EPISODES, seed=SEED)
            means, switches = [row.mean for row in found.scores.values()], [own.mean for own in found.switches.values()]
            figures.append([means[0], switches[0], means[1], switches[1], *means[2:]])
        row(name, *(f"{x:.4g}" for x in (best_base(task)[1], *np.mean(figures, 0))))


if __name__ == "__main__":
    parts = {
        "limits": limits,
        "logs": logs_alone,
        "head-start": head_start,
        "live": live,
        "trusted": trusted,
        "change": change,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    parts[args.part](args.tasks or list(TASKS), range(args.seeds))
