"""Run this file once for each new format version, to add its files to tests/data."""

import shutil
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from helpers import WALKERS, Walk, fit, walk
from torch import nn

import torch_ami as ami
from torch_ami.formats.files import FORMAT

DATA, EPISODES = Path(__file__).parent / "data", 60
LQR, GAINS = ami.LQR.paper()


def own_network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def camera():
    """An image beside an index that takes two digits."""
    space = gym.spaces.Dict({"image": gym.spaces.Box(0, 255, (22, 16), np.uint8), "index": gym.spaces.Discrete(2100)})
    return gym.wrappers.TransformObservation(walk(1), picture, space)


def picture(x):
    return {"image": np.full((22, 16), 128 + 20 * x[0], np.uint8), "index": int(2050 + 10 * x[0])}


CASES = {  # env, policies, method, oracle, observations
    "auto": lambda: (walk, WALKERS, "auto", ami.NeuralOracle(width=4, per_step=False), torch.eye(2)),
    "lookahead": lambda: (walk, WALKERS, "lookahead", ami.NeuralOracle(width=4), torch.eye(2)),
    "networks": lambda: (LQR, GAINS[:2], "ami", ami.NeuralOracle(width=2), torch.eye(4)),
    "enumerated": lambda: (
        LQR,
        GAINS,
        "ami",
        ami.EnumeratedOracle(ami.QuadraticClass(-torch.eye(4) * torch.arange(1, 5)[:, None, None], [0] * 4)),
        torch.eye(4),
    ),
    "least-squares": lambda: (walk, WALKERS, "maxiteration", ami.LeastSquaresOracle(), torch.eye(2)),
    "table": lambda: (*ami.small_mdp("chain"), "lookahead", ami.TableOracle(), torch.arange(3)),
    "auto-rule": lambda: (lambda: walk(20), WALKERS, "auto", ami.NeuralOracle(own_network), torch.eye(2)),
    "auto-base": lambda: (LQR, GAINS[:1], "auto", ami.EnumeratedOracle(LQR.value_class(GAINS[:1])), torch.eye(4)),
    "frozenlake": lambda: ("FrozenLake-v1", [lambda x: 1, lambda x: 2], "lookahead", None, torch.arange(16)),
    # From format 2 on:
    "pairs": lambda: (LQR, GAINS[:2], "ami", ami.NeuralOracle(width=2, per_step=True), torch.eye(4)),
    "camera": lambda: (camera, WALKERS, "auto", ami.NeuralOracle(width=2, effort=0.05), [picture([-1]), picture([1])]),
    "dwell": lambda: (walk, WALKERS, "lookahead", ami.NeuralOracle(width=4), torch.eye(2)),
}
OPTIONS = {"dwell": {"min_dwell": 3}}


def run(case, episodes, folder):
    env, policies, method, oracle, _ = CASES[case]()
    options = {"method": method, "oracle": oracle, **OPTIONS.get(case, {})}
    return fit(env, policies, episodes=episodes, log_dir=folder, resume=True, **options)


def observed(case, policy):
    observations = CASES[case]()[4]
    return [torch.as_tensor(ask(observations, 1)) for ask in (policy.values, policy.choose)]


def live(folder, steps):
    """The result of an `Online` run in this folder, after so many more steps."""
    options = {"horizon": 4, "trusted": "left", "afford": 0.5, "oracle": ami.NeuralOracle(width=4)}
    with ami.Online(
        Walk.observation_space, Walk.action_space, WALKERS, log_dir=folder, resume=True, **options
    ) as agent:
        for step in range(steps):
            action = agent.act(np.float32([step % 3 - 1, 0]))
            agent.observe(np.float32([(step + 1) % 3 - 1, 0]), 2 + action[0] * (step % 3 - 1), False, False)
        return agent.result()


def save_live(target):
    """With its logs, and rules that explain it."""
    with tempfile.TemporaryDirectory() as folder:
        result = live(folder, 4 * EPISODES)
        result.logs.save(target / "logs.pt")
        shutil.copy(Path(folder, "checkpoint.pt"), target)
    rules = ami.explain(result.policy)
    rules.save(target / "rules.pt")
    expected = {"returns": result.returns.tolist(), "logs": result.logs.digest(), "rules": observed("auto", rules)}
    torch.save(expected | {"policy": observed("auto", result.policy)}, target / "expected.pt")


if __name__ == "__main__":
    (DATA / f"format-{FORMAT}").mkdir()  # fails if this version has its files already
    save_live(DATA / f"format-{FORMAT}" / "live")
    for case in CASES:
        target = DATA / f"format-{FORMAT}" / case
        with tempfile.TemporaryDirectory() as folder:
            result = run(case, EPISODES, folder)
            result.policy.save(target / "policy.pt")
            shutil.copy(Path(folder, "checkpoint.pt"), target)
        torch.save(
            {"policy": observed(case, result.policy), "returns": result.returns.tolist()}, target / "expected.pt"
        )
