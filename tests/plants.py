"""Simulated plants and their recorded data frames, for the tests of input validation."""

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from gymnasium.spaces import Box, Discrete

import torch_ami as ami

BINARY_POLICIES = {"zero": lambda x: 0, "one": lambda x: 1}
TANK_POLICIES = {"low": lambda x: 0.45 - 0.1 * x[0], "high": lambda x: 0.8 - 0.1 * x[0]}
UNBOUNDED = Box(-np.inf, np.inf, (1,), np.float64)
CODES = [-9999, 9999, -999, -999.25, 99999, -32768, 32767, 65535, 2**31 - 1, 1e30, -1e30, 9.96921e36]


class Tank(gym.Env):
    """The reward is highest at level 1, which is between the steady states of the two `TANK_POLICIES`."""

    observation_space, action_space = Box(-1, 3, (1,), np.float64), Box(0, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(0, 2)
        return np.array([self.level]), {}

    def step(self, action):
        inflow = np.clip(action, 0, 1).item()
        self.level = 0.8 * self.level + 0.4 * inflow + 0.02 * self.np_random.normal()
        return np.array([self.level]), -((self.level - 1) ** 2), False, False, {}


class Bandit(gym.Env):
    """Independent uniform observations x. The reward is 1 if action == (x[0] > 0), otherwise 0."""

    action_space = Discrete(2)

    def __init__(self, feature_count=1):
        self.observation_space = Box(-10, 10, (feature_count,), np.float64)

    def draw_observation(self):
        self.state = self.np_random.uniform(-1, 1, self.observation_space.shape)
        return self.state.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw_observation(), {}

    def step(self, action):
        reward = float(action == (self.state[0] > 0))
        return self.draw_observation(), reward, False, False, {}


class TrippingBandit(Bandit):
    """Action 0 has reward 1. Action 1 has reward 2, or with probability 0.1 reward -100 and termination."""

    def step(self, action):
        tripped = bool(action == 1 and self.np_random.random() < 0.1)
        return self.draw_observation(), -100.0 if tripped else 1.0 + action, tripped, False, {}


def record_frame(env, policies, episode_count, horizon):
    """The `policies` take turns by episode. Columns: episode, time, x0, x1, ..., action, reward, terminated."""
    rows, actors = [], list(policies.values())
    for episode in range(episode_count):
        observation, _ = env.reset(seed=episode)
        for time in range(horizon):
            action = actors[episode % len(actors)](observation)
            next_observation, reward, terminated, _, _ = env.step(action)
            rows.append((episode, time, *observation, action, reward, terminated))
            observation = next_observation
            if terminated:
                break
    features = [f"x{index}" for index in range(len(observation))]
    return pd.DataFrame(rows, columns=["episode", "time", *features, "action", "reward", "terminated"])


def record_tank(episode_count=4, horizon=40, policies=TANK_POLICIES):
    return record_frame(Tank(), policies, episode_count, horizon)


def read_frame(frame, env=None, **overrides):
    """Calls `Logs.from_frame` with the column names of `record_frame` and the spaces of `env` (default: `Tank`)."""
    env = env or Tank()
    options = {name: name for name in ("reward", "time", "episode", "terminated")}
    options |= {"observations": [f"x{index}" for index in range(env.observation_space.shape[0])], "actions": "action"}
    options |= {"observation_space": env.observation_space, "action_space": env.action_space}
    return ami.Logs.from_frame(frame, **options | overrides)


def read_episodes(frame, observation_space=Tank.observation_space):
    """Calls `Logs` on the episodes of a `Tank` frame, whose last rows supply only the final observation."""
    episodes = [
        {
            "observations": rows[["x0"]].to_numpy(),
            "actions": rows[["action"]].to_numpy()[:-1],
            "rewards": rows["reward"].to_numpy()[:-1],
            "terminations": rows["terminated"].to_numpy()[:-1],
            "truncations": np.zeros(len(rows) - 1, bool),
        }
        for _, rows in frame.groupby("episode")
    ]
    return ami.Logs(episodes, observation_space, Tank.action_space)


def set_cells(frame, rows, column, value):
    frame = frame.copy()
    frame.loc[rows, column] = value
    return frame


def assert_same_records(actual, expected):
    torch.testing.assert_close(actual.records, expected.records, rtol=0, atol=0, equal_nan=True)


def make_agent(env, policies, horizon=10, **options):
    return ami.Online(env.observation_space, env.action_space, policies, horizon=horizon, **options)


def compute_accuracy(policy, feature_count=1, column=0):
    """Returns the fraction of random observations x in which `policy` chooses index (x[column] > 0)."""
    observations = np.random.default_rng(0).uniform(-1, 1, (500, feature_count))
    return float(np.mean(policy.choose(observations, 0) == (observations[:, column] > 0)))
