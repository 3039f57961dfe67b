"""What saved and exported policies contain, and what exported ones return for invalid inputs."""

import pickle
import zipfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import fit
from torch import nn

import torch_ami as ami

pytestmark = pytest.mark.usefixtures("short_training", "short_training_on_logs")
POLICIES = {"zero": lambda x: 0, "one": lambda x: 1}
VECTOR, IMAGE = Box(1, 2, (3,), np.float64), Box(0, 255, (16, 16), np.uint8)
NO_POLICY = 2**31 - 1


class Bandit(gym.Env):
    """Independent observations from `space`, which it appends to `log`. Rewards are noisy, and favor action 1."""

    action_space = Discrete(2)

    def __init__(self, space=VECTOR, log=None):
        self.observation_space, self.log = space, [] if log is None else log

    def draw_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.log.append(self.observation_space.sample())
        return self.log[-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw_observation(), {}

    def step(self, action):
        return self.draw_observation(), action + self.np_random.normal(), False, False, {}


def read_archive(path):
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def count_leaks(content, observations):
    """Returns how many `observations` are in `content`, as their own type, float32 or float64."""
    return sum(any(x.astype(dtype).tobytes() in content for dtype in (x.dtype, "f", "d")) for x in observations)


def make_network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 4), nn.Tanh(), nn.Linear(4, outputs))


OPTIONS = {
    "auto": dict,
    "lookahead": lambda: {"method": "lookahead"},
    "dwell": lambda: {"min_dwell": 2},
    "ami": lambda: {"method": "ami"},
    "maxiteration": lambda: {"method": ami.MaxIteration(rounds=1)},
    "per step": lambda: {"method": "ami", "oracle": ami.NeuralOracle(per_step=True)},
    "per policy": lambda: {"method": "ami", "oracle": ami.NeuralOracle(per_step=False)},
    "custom network": lambda: {"method": "ami", "oracle": ami.NeuralOracle(make_network)},
    "least squares": lambda: {"method": "ami", "oracle": ami.LeastSquaresOracle()},
    "image": lambda: {"space": IMAGE},
    "image with ami": lambda: {"space": IMAGE, "method": "ami"},
}


@pytest.mark.parametrize(("episodes", "horizon"), [(1, 1), (1, 4), (12, 4)])
@pytest.mark.parametrize("name", OPTIONS)
def test_saved_policy_has_no_observation(name, episodes, horizon, tmp_path):
    options, observations = OPTIONS[name](), []
    env = Bandit(options.pop("space", VECTOR), observations)
    episodes = max(episodes, 2) if name == "maxiteration" else episodes
    policy = fit(env, POLICIES, episodes=episodes, horizon=horizon, **options).policy
    policy.save(tmp_path / "policy.pt")
    assert count_leaks(read_archive(tmp_path / "policy.pt"), observations) == 0
    assert name == "custom network" or count_leaks(pickle.dumps(policy.selector), observations) == 0


@pytest.mark.parametrize("per_step", [None, True, False])
def test_discarding_samples_changes_no_value(per_step):
    oracle, observations = ami.NeuralOracle(per_step=per_step), np.random.default_rng(0).uniform(1, 2, (9, 3))
    for episodes in (1, 3):
        policy = fit(Bandit, POLICIES, method="ami", oracle=oracle, episodes=episodes, horizon=2).policy
        np.testing.assert_equal(policy.values(observations, 1), oracle.predict(torch.tensor(observations), 1).numpy())


def test_policy_from_logs_and_its_rules_have_no_observation(tmp_path):
    observations = []
    logs = fit(Bandit(VECTOR, observations), POLICIES, method="lookahead", episodes=16, horizon=10).logs
    policy = fit(logs, POLICIES).policy
    for each in (policy, ami.explain(policy)):
        each.save(tmp_path / "policy.pt")
        assert count_leaks(read_archive(tmp_path / "policy.pt"), observations) == 0


@pytest.mark.parametrize("name", ["lookahead", "custom network"])
def test_exported_files_have_no_observation_and_no_local_path(name, tmp_path):
    observations = []
    policy = fit(Bandit(VECTOR, observations), POLICIES, episodes=1, horizon=1, **OPTIONS[name]()).policy
    torch.export.save(policy.export(), tmp_path / "policy.pt2")
    policy.export_onnx(tmp_path / "policy.onnx")
    for content in (read_archive(tmp_path / "policy.pt2"), (tmp_path / "policy.onnx").read_bytes()):
        assert count_leaks(content, observations) == 0
        directories = [Path(path).parent for path in (ami.__file__, torch.__file__, __file__)] + [tmp_path]
        assert not any(bytes(directory) in content for directory in directories) and b'.py"' not in content


@pytest.mark.parametrize(
    ("space", "valid", "invalid"),
    [
        (Discrete(4, start=-1), [-1, 2], [-2, 3, 2**40]),
        (MultiDiscrete([2, 3]), [[0, 0], [1, 2]], [[2, 0], [0, -1]]),
        (MultiBinary(2), [[0, 1]], [[0, 2]]),
        (Dict({"a": Box(-1, 1, (1,)), "b": Discrete(3)}), [[-7.5, 2]], [[0, 3], [0, 0.5], [np.inf, 0]]),
    ],
    ids=["Discrete", "MultiDiscrete", "MultiBinary", "Dict"],
)
def test_invalid_inputs_give_the_invalid_index(space, valid, invalid, tmp_path):
    policy = fit(partial(Bandit, space), POLICIES, method="ami", episodes=20, horizon=3).policy
    policy.export_onnx(tmp_path / "policy.onnx")
    session, module = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), policy.export().module()
    observations = np.array(valid + invalid, space.dtype or np.float32)
    rows = policy.encode(observations[: len(valid)]) if space.dtype else torch.tensor(valid)
    for step in (0, 99, -1, -99):
        expected = policy.select(rows, step).tolist() if step >= 0 else [NO_POLICY] * len(valid)
        expected += [NO_POLICY] * len(invalid)
        assert session.run(None, {"observations": observations, "step": np.array(step)})[0].tolist() == expected
        assert module(torch.from_numpy(observations), torch.tensor(step)).tolist() == expected


def test_invalid_acting_index_gives_the_invalid_index():
    module = fit(Bandit, POLICIES, episodes=2, horizon=3, min_dwell=2).policy.export().module()
    acting, allowed = torch.tensor([1, 2, -2]), torch.ones(3, 2, dtype=torch.bool)
    chosen = module(torch.ones(3, 3).double(), torch.tensor(1), acting, torch.ones_like(acting), allowed)
    assert chosen.tolist() == [1, NO_POLICY, NO_POLICY]
