"""Invalid readings and autoreset steps in a live loop."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from plants import BINARY_POLICIES, CODES, TANK_POLICIES, UNBOUNDED, Bandit, Tank, compute_accuracy, make_agent

import torch_ami as ami

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def replay_readings(readings, space, horizon=None):
    """Returns the observations that the learner recorded, and those that the acting policy received."""
    received = []
    guard_options = {"guard": lambda x: received.append(float(x[0])) or ["zero"], "method": "ami"}
    agent = ami.Online(space, Discrete(2), BINARY_POLICIES, horizon=horizon or len(readings) - 1, **guard_options)
    for step in range(len(readings) - 1):
        agent.act(np.array([readings[step]], space.dtype))
        agent.observe(np.array([readings[step + 1]], space.dtype), 1.0, False, False)
    result = agent.result()
    assert result.returns.sum() == len(readings) - 1
    records = result.logs.records
    return torch.cat([records.rows, records.last[-1:]])[:, 0].tolist(), received


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("space", [Box(-10, 10, (1,), np.float64), UNBOUNDED], ids=["bounded", "unbounded"])
def test_learner_gets_the_last_valid_value_and_the_guard_gets_the_code(code, space):
    readings = [0.5, 0.25, code, code, 0.75, 1.0, 0.5]
    with pytest.warns(RuntimeWarning, match="no-data code") as caught:
        recorded, received = replay_readings(readings, space, horizon=3)
    assert recorded == [0.5, 0.25, 0.25, 0.25, 0.75, 1.0, 0.5] and received == readings[:-1] and len(caught) == 1


@pytest.mark.usefixtures("short_training")
def test_outlier_is_held_unless_it_persists_and_varies():
    with pytest.warns(RuntimeWarning, match="outlier"):
        recorded, _ = replay_readings([0.5, 500, 500, 0.25, 300, 301, 302], Box(0, 1, (1,)))
    assert recorded == [0.5, 0.5, 0.5, 0.25, 0.25, 301, 302]


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize(
    ("readings", "space"),
    [
        ([0.5, 1.25, -0.5, 3], Box(0, 1, (1,))),
        ([300, 310, 290], Box(0, 1, (1,))),
        ([2.0**step for step in range(80)], Box(0, 1, (1,), np.float64)),
        ([(-10.0) ** step for step in range(25)], UNBOUNDED),
        ([0, 0, 65535, 0, 65535], UNBOUNDED),
        ([999, 1001, 999], UNBOUNDED),
    ],
)
def test_legitimate_extreme_readings_are_kept(readings, space):
    assert replay_readings(readings, space)[0] == readings


def test_one_code_does_not_degrade_the_policy():
    env = Bandit()
    agent, (observation, _) = make_agent(env, BINARY_POLICIES), env.reset(seed=0)
    with pytest.warns(RuntimeWarning, match="-9999"):
        for step in range(600):
            observation, reward, *_ = env.step(agent.act(observation))
            observation[0] = -9999 if step == 203 else observation[0]
            agent.observe(observation, reward, False, False)
    assert compute_accuracy(agent.result().policy) >= 0.9


@pytest.mark.usefixtures("short_training")
def test_code_without_a_substitute_is_refused_and_the_call_can_be_repeated():
    agent, x = make_agent(Bandit(), BINARY_POLICIES, feature_names=["level"]), np.zeros(1)
    with pytest.raises(ValueError, match=r"level is -9999, .* no earlier reading"):
        agent.act(x - 9999)
    for reward in (1.0, -100.0):
        agent.act(x)
        with pytest.raises(ValueError, match=r"reward is -32768, .* call observe again"):
            agent.observe(x, -32768, False, False)
        agent.observe(x, reward, False, False)
    agent.act(x)
    agent.observe(x, -9999, True, False)
    assert agent.result().returns.tolist() == [1 - 100 - 9999]


def run_without_reset(agent, env, episode_count):
    (observation, _), finished_count = env.reset(seed=0), 0
    while finished_count < episode_count:
        observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
        agent.observe(observation, reward, terminated, truncated)
        finished_count += terminated or truncated
    return agent.result()


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("horizon", [12, 30])
def test_autoreset_steps_are_not_recorded(horizon):
    env = gym.wrappers.Autoreset(gym.wrappers.TimeLimit(Tank(), 12))
    result = run_without_reset(make_agent(env, TANK_POLICIES, horizon), env, 8)
    assert result.episodes["lengths"].tolist() == [12] * 8 and result.logs.records.rewards.all()


@pytest.mark.usefixtures("short_training")
def test_autoreset_is_refused_where_zero_rewards_make_it_ambiguous():
    env = gym.wrappers.Autoreset(gym.wrappers.TimeLimit(Bandit(), 10))
    with pytest.raises(ValueError, match=r"appears to autoreset.*env\.reset\(\)"):
        run_without_reset(make_agent(env, BINARY_POLICIES), env, 3)


@pytest.mark.usefixtures("short_training")
def test_truncating_a_system_that_never_stops_is_not_an_autoreset():
    env = Bandit()
    agent, (observation, _) = make_agent(env, BINARY_POLICIES), env.reset(seed=0)
    for step in range(120):
        observation, reward, *_ = env.step(agent.act(observation))
        agent.observe(observation, reward, False, step % 10 == 9)
    assert agent.result().episodes["lengths"].tolist() == [10] * 12
