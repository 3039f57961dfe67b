import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import WALKERS, Spy, Walk, closure, fit, normal_starts, train, walk

import torch_ami as ami


class Recorder(gym.Wrapper):
    def __init__(self, env, log):
        super().__init__(env)
        self.log = log

    def reset(self, **options):
        self.observation, info = self.env.reset(**options)
        return self.observation, info

    def step(self, action):
        before, outcome = self.observation, self.env.step(action)
        self.observation = outcome[0]
        self.log.append((before, outcome[0]))
        return outcome


@pytest.mark.parametrize("method", ["ami", "auto"])
def test_a_sequence_is_played_in_order_and_then_again(method):
    (env, policies), starts = ami.LQR.paper(dtype=torch.float64), normal_starts(30)
    result = fit(env, [policies[0]] * 2, method=method, adversary=ami.StartSequence(starts), episodes=70)
    np.testing.assert_allclose(result.returns, np.tile(env.exact(policies).values(starts, 0)[:, 0], 3)[:70])


def test_a_distribution_shifts_at_the_exact_episode():
    env, policies = ami.LQR.paper()
    phases = {
        0: lambda n, _: torch.zeros(n, 4),
        37: lambda n, _: torch.ones(n, 4),
        90: lambda n, _: np.zeros((n, 4)),
    }
    result = fit(env, policies, method="ami", oracle=Spy(), adversary=ami.ShiftingDistribution(phases), episodes=200)
    assert np.flatnonzero(result.returns).tolist() == list(range(37, 90))


def test_the_adaptive_adversary_finds_regret_and_ami_still_learns():
    env, policies = ami.LQR.paper()
    usual, hard = (
        train(env, policies, ami.AMI(ami.LeastSquaresOracle()), 5000, adversary=adversary, regret=True)
        for adversary in (ami.FixedDistribution(), ami.AdaptiveAdversary())
    )
    assert hard.regret()[300] > 1.3 * usual.regret()[300]
    assert closure(env, policies, hard.policy) > 0.999


def test_the_adaptive_adversary_picks_hard_seeds_without_stepping():
    log = []
    result = fit(
        lambda: Recorder(walk(), log), WALKERS, method="lookahead", adversary=ami.AdaptiveAdversary(), steps=1500
    )
    assert len(log) == result.steps
    late = [abs(before[0]) for before, _ in log[len(log) // 2 :] if before[1] == 0]
    assert np.mean(late) > 1.3  # the environment's own starts average 0.8


@pytest.mark.parametrize(
    ("name", "state", "first", "action"),
    [
        ("Pendulum-v1", [0.5, -1], [np.cos(0.5), np.sin(0.5), -1], 0),
        ("CartPole-v1", [0.1, 0, 0.05, 0], [0.1, 0, 0.05, 0], 0),
        ("MountainCar-v0", [-1, 0.01], [-1, 0.01], 0),
        ("Acrobot-v1", [0, 0, 1, 2], [1, 0, 1, 0, 1, 2], 0),
        ("FrozenLake-v1", [10], 10, 0),
        ("InvertedPendulum-v5", [0.1, 0.05, 0.2, 0], [0.1, 0.05, 0.2, 0], 0),
    ],
)
def test_exact_starts(name, state, first, action):
    log = []
    ami.evaluate(lambda: Recorder(gym.make(name), log), [lambda x: action], starts=[state], horizon=2)
    np.testing.assert_allclose(log[0][0], first, atol=1e-6)


def test_wrappers_see_an_exact_start_and_the_episode_goes_on_from_it():
    log = []

    def make():
        return Recorder(gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda x: 2 * x, None), log)

    fit(make, [lambda x: 0], adversary=ami.StartSequence([[0.5, -1]]), episodes=1, horizon=2)
    np.testing.assert_allclose(log[0][0] / 2, [np.cos(0.5), np.sin(0.5), -1], atol=1e-6)
    assert log[0][1][2] / 2 == pytest.approx(-1 + 15 * np.sin(0.5) * 0.05, abs=1e-6)


def test_other_environments_need_a_setter():
    def set_state(env: Walk, state):
        env.x = state[0]
        return env.observe()

    log, starts = [], ami.StartSequence([2.5])
    fit(ami.GymEnv(lambda: Recorder(walk(), log), set_state=set_state), WALKERS, adversary=starts, episodes=1)
    assert log[0][0].tolist() == [2.5, 0]
    with pytest.raises(ValueError, match="state of LunarLander cannot be set"):
        fit("LunarLander-v3", [lambda x: 0], adversary=starts, episodes=1)
    with pytest.raises(ValueError, match="has 2 numbers, but this start has 1"):
        fit("Pendulum-v1", [lambda x: 0], adversary=starts, episodes=1)


def test_seeds_repeat_starts():
    returns = fit(walk, [lambda x: 0], adversary=ami.StartSequence(seeds=[5, 6]), episodes=4).returns
    assert returns[0] == returns[2] != returns[1] == returns[3]


@pytest.mark.parametrize("method", ["ami", "maxiteration", "auto"])
def test_turns_do_not_fall_into_step_with_a_periodic_adversary(method):
    env = ami.TabularMDP(np.full((2, 2, 2), 0.5), [[10, 11], [0, 1]], horizon=1)
    policies = [ami.TablePolicy(0), ami.TablePolicy(1)]
    result = fit(env, policies, method=method, adversary=ami.StartSequence([0, 1]), episodes=4000)
    assert result.policy.choose(np.arange(2), 0).tolist() == [1, 1]
    assert "shared starts" not in str(result)


def test_fractions_are_not_taken_for_seeds():
    with pytest.raises(ValueError, match="reset seeds"):
        fit(walk, WALKERS, adversary=ami.FixedDistribution(lambda count, _: torch.rand(count)))
