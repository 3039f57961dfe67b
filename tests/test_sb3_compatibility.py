"""Stable-Baselines3 models whose spaces or wrappers differ from the environment's."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import fit
from stable_baselines3 import A2C, DQN, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import torch_ami as ami

VECTOR, ACTION = Box(-9, 9, (2,)), Box(-2, 2, (1,))
IMAGE = Box(0, 255, (8, 8, 3), np.uint8)


class Sampler(gym.Env):
    """Replays seeded samples from its observation space for 5 steps. The reward is the sum of the action."""

    def __init__(self, observation_space=VECTOR, action_space=ACTION):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(0)
        self.observations = [self.observation_space.sample() for _ in range(6)]
        return self.observations.pop(), {}

    def step(self, action):
        return self.observations.pop(), float(np.sum(action)), False, not self.observations, {}


def make_model(env):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, Dict) else "MlpPolicy"
    return A2C(policy, env, seed=0, device="cpu", policy_kwargs={"net_arch": [4]})


def evaluate_return(env, policy):
    return ami.evaluate(env, [policy], 1, horizon=5)["policy_0"].mean


def compute_reference_return(model, venv):
    observation, total = venv.reset(), 0.0
    for _ in range(5):
        action = model.predict(observation, deterministic=True)[0]
        observation, total = venv.step(action)[0], total + float(action.sum())
    return total


@pytest.mark.parametrize(
    ("model_space", "env_space"),
    [
        (Discrete(3), ACTION),
        (ACTION, Discrete(3)),
        (Discrete(2), Discrete(5)),
        (Discrete(5), Discrete(2)),
        (Discrete(3), Discrete(3, start=-1)),
        (MultiDiscrete([2, 3]), MultiDiscrete([3, 3])),
        (MultiDiscrete([2, 3]), MultiDiscrete([2, 3], start=[0, -1])),
        (MultiBinary(2), MultiBinary(3)),
        (MultiBinary(2), Box(0, 1, (2,))),
        (ACTION, Box(-2, 2, (2,))),
        (ACTION, Box(-1, 1, ())),
        (ACTION, Dict({"force": ACTION})),
    ],
    ids=str,
)
def test_mismatched_action_space_is_refused(model_space, env_space):
    with pytest.raises(ValueError, match="'policy_0': the model's action_space"):
        evaluate_return(Sampler(VECTOR, env_space), make_model(Sampler(VECTOR, model_space)))


@pytest.mark.parametrize(
    ("model_space", "env_space"),
    [
        (Discrete(64), Discrete(16)),
        (Discrete(4), Discrete(4, start=1)),
        (Discrete(4), VECTOR),
        (Box(0, 1, (4,)), Discrete(4)),
        (MultiDiscrete([4, 4]), MultiDiscrete([4, 3])),
        (MultiBinary(2), VECTOR),
        (VECTOR, Dict({"a": VECTOR})),
        (Dict({"a": VECTOR}), VECTOR),
        (Dict({"a": VECTOR}), Dict({"b": VECTOR})),
        (Dict({"a": VECTOR, "b": Discrete(3)}), Dict({"a": VECTOR, "b": Discrete(2)})),
        (IMAGE, Box(0, 1, (8, 8, 3))),
        (Box(0, 1, (8, 8, 3)), IMAGE),
    ],
    ids=str,
)
def test_mismatched_observation_space_is_refused(model_space, env_space):
    with pytest.raises(ValueError, match="'policy_0': the model's observation_space"):
        evaluate_return(Sampler(env_space), make_model(Sampler(model_space)))


def test_mismatch_is_refused_by_every_entry_point(tmp_path):
    env, model = Sampler(VECTOR, Discrete(5)), make_model(Sampler(VECTOR, Discrete(2)))
    result = fit(env, {"agent": lambda x: 0}, episodes=2, horizon=5)
    result.policy.save(tmp_path / "policy.pt")
    for call in (
        partial(fit, env, horizon=5),
        partial(fit, result.logs),
        partial(ami.Online, VECTOR, Discrete(5), horizon=5),
        partial(ami.load, tmp_path / "policy.pt"),
    ):
        with pytest.raises(ValueError, match="action_space is Discrete\\(2\\)"):
            call({"agent": model})


@pytest.mark.parametrize(
    ("model_spaces", "env_spaces", "options"),
    [
        ((MultiBinary(2), MultiBinary(2)), (MultiDiscrete([2, 2]), MultiDiscrete([2, 2])), {}),
        ((Box(0, 1, (2,)), Discrete(3)), (MultiBinary(2), MultiDiscrete([3])), {}),
        ((Box(-np.inf, np.inf, (2,)), ACTION), (VECTOR, Box(-2, 2, ())), {}),
        ((IMAGE, ACTION), (IMAGE, ACTION), {}),
        ((VECTOR, Discrete(2)), (VECTOR, Discrete(5)), {"rescale": False}),
    ],
)
def test_equivalent_spaces_are_accepted(model_spaces, env_spaces, options):
    model, make_env = make_model(Sampler(*model_spaces)), partial(Sampler, *env_spaces)
    expected = compute_reference_return(model, DummyVecEnv([partial(Sampler, env_spaces[0], model_spaces[1])]))
    assert evaluate_return(make_env(), ami.SB3Policy(model, **options)) == pytest.approx(expected, abs=1e-5)


def test_unbounded_observations_are_checked_by_value():
    model = make_model(Sampler(MultiDiscrete([3, 3])))
    policy = ami.Online(Box(-np.inf, np.inf, (2,), np.float64), ACTION, [model], horizon=5).result().policy
    assert policy.act(np.array([2.0, 0.0]), 0) == model.predict(np.array([2, 0]), deterministic=True)[0]
    with pytest.raises(ValueError, match=r"has the value 1\.5"):
        policy.act(np.array([1.5, 0.0]), 0)


def follow_advice(env, model):
    with pytest.raises(ValueError, match="env = ") as raised:
        evaluate_return(env, model)
    return eval(str(raised.value).split("env = ")[1], {"gym": gym, "np": np, "env": env})


@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize(
    "space",
    [VECTOR, Box(1, 2, (2,)), Box(-1, 1, (2, 3)), Dict({"a": VECTOR, "b": Box(1, 2, (1,))})],
    ids=str,
)
def test_frame_stack_advice_reproduces_the_training_inputs(space, is_normalized):
    venv = DummyVecEnv([partial(Sampler, space)])
    if is_normalized:
        venv = VecNormalize(venv)
        compute_reference_return(make_model(venv), venv)
        venv.training = False
    venv = VecFrameStack(venv, 3)
    model = make_model(venv)
    actual = evaluate_return(follow_advice(Sampler(space), model), model)
    assert actual == pytest.approx(compute_reference_return(model, venv), rel=1e-4)


@pytest.mark.parametrize("shape", [(8, 8, 1), (1, 8, 8)])
def test_frame_stack_advice_works_for_images(shape):
    space = Box(0, 255, shape, np.uint8)
    venv = VecFrameStack(DummyVecEnv([partial(Sampler, space)]), 4)
    model = make_model(venv)
    actual = evaluate_return(follow_advice(Sampler(space), model), model)
    assert actual == pytest.approx(compute_reference_return(model, venv), rel=1e-4)


@pytest.mark.parametrize("model_space", [Dict({"a": VECTOR}), Box(-9, 9, (3,))], ids=str)
def test_advice_for_dict_observations_works(model_space):
    model, env = make_model(Sampler(model_space)), Sampler(Dict({"a": VECTOR, "b": ACTION}))
    wrapped = follow_advice(env, model)
    expected = compute_reference_return(model, DummyVecEnv([lambda: wrapped]))
    assert evaluate_return(wrapped, model) == pytest.approx(expected, rel=1e-4)


def train_and_reload(algorithm, venv, directory, **options):
    options |= {} if algorithm is A2C else {"buffer_size": 10}
    policy = "MultiInputPolicy" if isinstance(venv.observation_space, Dict) else "MlpPolicy"
    algorithm(policy, venv, seed=0, device="cpu", policy_kwargs={"net_arch": [4]}, **options).learn(7).save(
        directory / "model"
    )
    return algorithm.load(directory / "model", device="cpu")


@pytest.mark.parametrize(
    ("algorithm", "space"), [(A2C, VECTOR), (A2C, Dict({"a": VECTOR})), (SAC, Box(-9, 9, (2,), np.float64))]
)
def test_model_without_its_normalization_statistics_is_refused(algorithm, space, tmp_path):
    make_env = partial(Sampler, space)
    venv = VecNormalize(DummyVecEnv([make_env]))
    model, venv.training = train_and_reload(algorithm, venv, tmp_path), False
    for vec_normalize in (None, VecNormalize(DummyVecEnv([make_env]))):
        with pytest.raises(ValueError, match=r"VecNormalize\.load"):
            evaluate_return(make_env(), ami.SB3Policy(model, vec_normalize) if vec_normalize else model)
    expected = compute_reference_return(model, venv)
    assert evaluate_return(make_env(), ami.SB3Policy(model, venv)) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="statistics of shape"):
        other = VecNormalize(DummyVecEnv([partial(Sampler, Box(1, 2, (3,)))]))
        other.reset()
        evaluate_return(make_env(), ami.SB3Policy(model, other))


@pytest.mark.parametrize(
    ("algorithm", "spaces", "normalizes_rewards", "options"),
    [
        (A2C, (VECTOR, ACTION), False, {}),
        (SAC, (Box(-9, 9, (2,), np.float64), ACTION), False, {}),
        (DQN, (VECTOR, Discrete(3)), False, {}),
        (A2C, (Box(-9, 9, (2,), np.float64), ACTION), True, {}),
        (A2C, (Discrete(3), ACTION), True, {}),
        (A2C, (VECTOR, ACTION), True, {"vec_normalize": False}),
    ],
)
def test_model_trained_on_raw_observations_is_accepted(algorithm, spaces, normalizes_rewards, options, tmp_path):
    venv = DummyVecEnv([partial(Sampler, *spaces)])
    model = train_and_reload(algorithm, VecNormalize(venv, norm_obs=False) if normalizes_rewards else venv, tmp_path)
    actual = evaluate_return(Sampler(*spaces), ami.SB3Policy(model, **options))
    assert actual == pytest.approx(compute_reference_return(model, venv), rel=1e-4)
