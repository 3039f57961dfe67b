"""Time and added memory at ten times the usual size, and on large inputs. Each case has a process of its own."""

import argparse
import multiprocessing
import resource
from functools import partial

import gymnasium as gym
import numpy as np
from common import header, row, timed
from speed import gymnasium
from tasks import TASKS

import torch_ami as ami

USUAL = {"episodes": 200, "horizon": 100, "count": 3, "size": 8}


class Lottery(gym.Env):
    """One of 100,000 states at random."""

    observation_space, action_space = gym.spaces.Discrete(100_000), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return int(self.np_random.integers(100_000)), {}

    def step(self, action):
        return int(self.np_random.integers(100_000)), self.np_random.random(), False, False, {}


# A case makes its data, and gives the work to measure and its steps.


def simulated(**changes):
    size = USUAL | changes
    episodes = size.pop("episodes")
    return partial(ami.fit, *gymnasium(**size), episodes=episodes, progress=False), episodes * size["horizon"]


def discrete(steps):
    return partial(ami.fit, Lottery, [lambda x: 0, lambda x: 1], steps, horizon=50, progress=False), steps


def images(steps):
    task = TASKS["catch"]
    return partial(ami.fit, task.make_env, list(map(ami.batched, task.policies.values())), steps, progress=False), steps


def logged(steps, size=8):
    make_env, policies = gymnasium(100, 3, size)
    env, rng, episodes = make_env(), np.random.default_rng(0), []
    for number in range(steps // 100):
        x, never = rng.normal(size=(101, size)).astype(np.float32), np.zeros(100, bool)
        fields = {"observations": x, "actions": policies[number % 3](x[:-1]), "rewards": -np.abs(x[1:, 0])}
        episodes.append(fields | {"terminations": never, "truncations": never})
    return lambda: ami.fit(ami.Logs(episodes, env.observation_space, env.action_space), policies, progress=False), steps


def live(steps):
    make_env, policies = gymnasium(100, 3, 8)
    env = make_env()

    def work():
        agent = ami.Online(env.observation_space, env.action_space, policies, horizon=100)
        for seed in range(steps // 100):
            x, _ = env.reset(seed=seed)
            for _ in range(100):
                x, *outcome = env.step(agent.act(x))
                agent.observe(x, *outcome)

    return work, steps


CASES = {
    "usual": simulated,
    **{f"10x-{name}": partial(simulated, **{name: 10 * size}) for name, size in USUAL.items()},
    **{f"discrete-{steps}": partial(discrete, steps) for steps in (200, 20_000)},
    **{f"images-{steps}": partial(images, steps) for steps in (400, 4000)},
    **{f"logs-{steps}": partial(logged, steps) for steps in (20_000, 1_000_000)},
    "logs-wide": partial(logged, 1_000_000, size=64),
    **{f"live-{steps}": partial(live, steps) for steps in (20_000, 250_000, 500_000)},
}


def measure(name):
    work, steps = CASES[name]()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = timed(work)
    memory = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    row(name, f"{steps:,}", f"{seconds:.1f}", f"{1e6 * seconds / steps:,.0f}", f"{memory:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    header("case", "steps", "seconds", "µs a step", "added memory")
    for name in parser.parse_args().cases or CASES:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name,))
        process.start()
        process.join()
