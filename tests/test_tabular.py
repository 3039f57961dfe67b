import itertools

import numpy as np
import pytest
import torch
from helpers import fit, generator, random_mdp, train
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_ami as ami

seeds = st.integers(0, 10**6)


@pytest.mark.parametrize(
    ("name", "bases", "worst", "following", "optimal"),
    [("chain", [2, 0], 10, 10, 10), ("trap", [0.01, 0, 0], 0.01, 0.01, 8), ("ties", [0, 0, 0], 0, 8, 8),
     ("selection-bias", [0.5, 0.8], 0.8, 0.8, 0.8)],
)  # fmt: skip
def test_small_mdps(name, bases, worst, following, optimal):
    env, policies = ami.small_mdp(name)
    exact, start = env.exact(policies), env.sample_starts(1, generator())
    np.testing.assert_allclose(exact.values(start, 0)[0], bases)
    found = [exact.worst(start, 0), ami.max_following(exact, start, generator()), exact.optimal(start)]
    np.testing.assert_allclose(torch.cat(found), [worst, following, optimal])


@given(seeds, st.integers(1, 6), st.floats(0, 0.5))
def test_max_following_and_its_approximations_keep_their_promises(seed, horizon, beta):
    env, policies = random_mdp(seed, horizon=horizon)
    exact, states = env.exact(policies), torch.arange(4)
    best, following = exact.values(states, 0).amax(1), ami.max_following(exact, states, generator())
    worst = exact.worst(states, beta)
    assert (following >= best - 1e-9).all()
    assert (following <= exact.optimal(states) + 1e-9).all()
    assert (worst >= best - horizon * beta - 1e-7).all()
    assert (worst <= following + 1e-9).all()


@given(seeds, st.floats(0, 0.6))
def test_the_worst_approximate_policy_matches_brute_force(seed, beta):
    env, policies = random_mdp(seed, states=2, policies=2)
    exact, states = env.exact(policies), torch.arange(2)
    tables = [exact.values(states, h).numpy() for h in range(3)]
    options = [np.flatnonzero(row >= row.max() - beta - 1e-9) for table in tables for row in table]
    lowest = np.full(2, np.inf)
    for picks in itertools.product(*options):
        value = np.zeros(2)
        for h in (2, 1, 0):
            actions = [int(policies[picks[2 * h + s]].actions[s]) for s in range(2)]
            value = env.rewards.numpy()[[0, 1], actions] + env.transitions.numpy()[[0, 1], actions] @ value
        lowest = np.minimum(lowest, value)
    np.testing.assert_allclose(exact.worst(states, beta), lowest)


@settings(max_examples=8)
@given(seeds)
def test_estimates_converge_to_the_exact_values(seed):
    env, policies = random_mdp(seed)
    policy = train(env, policies, ami.AMI(exploration=0.5), 100_000).policy
    states = torch.arange(4)
    np.testing.assert_allclose(policy.values(states, 0), env.exact(policies).values(states, 0), atol=0.05)


@pytest.mark.parametrize("oracle", [ami.TableOracle, ami.NeuralOracle])
def test_estimates_are_free_of_selection_bias(oracle):
    env, policies = ami.small_mdp("selection-bias")
    policy = train(env, policies, ami.AMI(oracle(), exploration=0.3), 10_000).policy
    np.testing.assert_allclose(policy.values(np.array([0]), 0), [[0.5, 0.8]], atol=0.06)


@pytest.mark.parametrize("method", ["ami", "maxiteration", "lookahead", "auto"])
@pytest.mark.parametrize("oracle", [ami.TableOracle, ami.NeuralOracle])
@pytest.mark.usefixtures("short_training")
def test_choices_do_not_depend_on_the_scale_of_rewards(method, oracle):
    env, policies = ami.small_mdp("chain")
    large = ami.TabularMDP(env.transitions, env.rewards * 1e5, env.horizon)
    ours, theirs = (fit(e, policies, method=method, oracle=oracle(), episodes=300) for e in (env, large))
    np.testing.assert_allclose(theirs.returns, ours.returns * 1e5)
    states = np.arange(3)
    np.testing.assert_allclose(theirs.policy.values(states, 0) / 1e5, ours.policy.values(states, 0), atol=1e-3)


def test_bad_mdps_are_named():
    with pytest.raises(ValueError, match="transitions must hold probabilities"):
        ami.TabularMDP(np.ones((2, 1, 2)), np.zeros((2, 1)), 3)
    with pytest.raises(ValueError, match="each start must be one state, from 0 to 2"):
        fit(*ami.small_mdp("chain"), adversary=ami.StartSequence([7]), episodes=4)


def tree_by_brute_force(env, beta):
    """Values by the docs' table, over every path: (values of each prefix, the worst admissible value)."""
    K, H, secrets = env.branches, env.horizon, env.secrets.tolist()

    def mean(path):
        if K in path[:-1]:
            return 0
        if path[-1] == K:
            return 0.75 if list(path[:-1]) == secrets[:-1] else 0.5
        depths = [j for j in range(1, H + 1) if list(path) == secrets[:j] + [secrets[j - 1]] * (H - j)]
        return 0.5 + max(depths, default=0) * env.gap

    def values(prefix):
        return [mean(prefix + (k,) * (H - len(prefix))) for k in range(K + 1)]

    def worst(prefix):
        if len(prefix) == H:
            return mean(prefix)
        own = values(prefix)
        return min(worst((*prefix, k)) for k in range(K + 1) if own[k] >= max(own) - beta - 1e-12)

    return values, worst(())


@pytest.mark.parametrize(("branches", "horizon"), [(2, 2), (2, 5), (3, 4)])
@pytest.mark.parametrize("slack", [0.5, 1])
def test_the_tree_matches_brute_force(branches, horizon, slack):
    env = ami.LowerBoundTree(branches, horizon, seed=horizon)
    exact, root = env.exact(env.policies), env.sample_starts(1, generator())
    values, worst = tree_by_brute_force(env, slack * env.gap)
    for step in range(horizon):
        for prefix in itertools.product(range(branches + 1), repeat=step):
            row = torch.tensor([[a + 1 for a in prefix] + [0] * (horizon - step)])
            np.testing.assert_allclose(exact.values(row, step)[0], values(prefix))
    assert float(exact.worst(root, slack * env.gap)) == worst == (0.75 if slack < 1 else 0.5)
    assert float(ami.max_following(exact, root, generator())) == 0.75


def test_ami_finds_the_best_leaf():
    env = ami.LowerBoundTree(3, 3)
    policy = train(env, env.policies, ami.AMI(ami.TableOracle(), exploration=0.5), 200_000).policy
    assert ami.evaluate(env, [policy], 20_000)["policy_0"].mean == pytest.approx(0.75, abs=0.01)


def test_a_huge_tree_runs():
    env = ami.LowerBoundTree(10, 20)
    result = fit(env, env.policies, method="ami", oracle=ami.TableOracle(), beta=env.gap / 2, episodes=2000)
    assert (result.episodes["worst_approximate"] == 0.75).all()
    assert set(result.returns) == {0, 1}
