import itertools

import numpy as np
import pytest
import torch
from helpers import fit, generator, normal_starts
from hypothesis import given
from hypothesis import strategies as st

import torch_ami as ami

STARTS = torch.tensor([[1, 0, 0, 0], [1, 1, 1, 1], [1, -2, 0.5, 3]], dtype=torch.float64)


def plain_return(env, gains, x):
    A, B, Q, R = (matrix.numpy() for matrix in (env.A, env.B, env.Q, env.R))
    total = 0.0
    for gain in gains:
        u = -gain @ x
        total, x = total - x @ Q @ x - u @ R @ u, A @ x + B @ u
    return total - x @ Q @ x


def test_reference_values():
    env, policies = ami.LQR.paper()
    exact = env.exact(policies)
    expected = [
        [-1.220215, -3.776687, -3.776687, -3.776687],
        [-16.906840, -15.855132, -16.026288, -17.825191],
        [-53.728804, -47.111980, -50.433356, -28.555142],
    ]
    np.testing.assert_allclose(exact.values(STARTS, 0), expected, atol=1e-6)
    following = ami.max_following(exact, STARTS, generator())
    np.testing.assert_allclose(following, [-1.220215, -12.033082, -24.531567], atol=1e-6)
    assert exact.optimal(torch.eye(4).double()).sum() == pytest.approx(-4.299196, abs=1e-6)
    assert exact.worst(normal_starts(100_000), 0.2).mean() == pytest.approx(-7.61, abs=0.06)


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 3), st.integers(1, 6))
def test_rollouts_and_values_match_a_plain_loop(seed, states, actions, horizon):
    rng = np.random.default_rng(seed)
    A, B, Q = (
        rng.normal(size=(states, states)) / 2,
        rng.normal(size=(states, actions)),
        rng.random((states, states)),
    )
    env = ami.LQR(A, B, Q, np.eye(actions), horizon, dtype=torch.float64)
    gain, starts = rng.normal(size=(actions, states)) / 4, rng.normal(size=(3, states))
    expected = [plain_return(env, [gain] * horizon, x) for x in starts]
    played = ami.evaluate(env, {"gain": gain, "function": lambda x: -gain @ x}, starts=starts).returns
    for values in (*played.values(), env.exact([gain]).values(torch.tensor(starts), 0)[:, 0]):
        np.testing.assert_allclose(values, expected, rtol=1e-9, atol=1e-12)


def test_the_optimal_controller_earns_its_value():
    env, policies = ami.LQR.paper()
    played = [plain_return(env, env.optimal_gains().numpy(), x) for x in STARTS.numpy()]
    np.testing.assert_allclose(env.exact(policies).optimal(STARTS), played)


@pytest.mark.parametrize("beta", [0, 0.2, 2, 1000])
def test_the_worst_approximate_policy_matches_brute_force(beta):
    paper, policies = ami.LQR.paper()
    env = ami.LQR(paper.A, paper.B, paper.Q, paper.R, horizon=3)
    exact, gains = env.exact(policies), [policy.gain.numpy() for policy in policies]

    def allowed(path, x):
        for step, k in enumerate(path):
            values = exact.values(torch.tensor(x)[None], step)[0]
            if values[k] < values.max() - beta - 1e-9:
                return False
            x = (env.A.numpy() - gains[k]) @ x
        return True

    starts = torch.cat([STARTS, normal_starts(5)])
    paths = list(itertools.product(range(4), repeat=3))
    brute = [min(plain_return(env, [gains[k] for k in p], x) for p in paths if allowed(p, x)) for x in starts.numpy()]
    np.testing.assert_allclose(exact.worst(starts, beta), brute)


def test_noisy_values_match_simulation():
    env, policies = ami.LQR.paper(noise=0.3)
    exact, starts = env.exact(policies), STARTS[1].expand(40_000, 4)
    policy = fit(env, policies, method="ami", oracle=ami.LeastSquaresOracle(), episodes=500).policy
    scores = ami.evaluate(env, policy, starts=starts)
    assert scores["policy_2"].mean == pytest.approx(float(exact.values(starts[:1], 0)[0, 2]), abs=0.1)
    assert scores["switching"].mean == pytest.approx(
        float(exact.follow(starts, policy.choose, generator()).mean()), abs=0.1
    )


def test_beta_is_refused_where_it_cannot_be_computed():
    paper, policies = ami.LQR.paper()
    with pytest.raises(ValueError, match="branch 4\\^39"):
        fit(ami.LQR(paper.A, paper.B, paper.Q, paper.R, horizon=40), policies, method="ami", beta=0.2, episodes=9)
    with pytest.raises(ValueError, match="beta needs noise=0"):
        fit(*ami.LQR.paper(noise=0.1), method="ami", beta=0.2, episodes=9)
    with pytest.raises(ValueError, match="beta needs exact values"):
        fit("CartPole-v1", [lambda x: 0], beta=0.2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("A", np.ones((2, 3))), ("B", np.ones((3, 1))), ("Q", np.eye(3)), ("R", np.eye(2)), ("A", [[1, np.nan], [0, 1]]),
     ("horizon", 0), ("horizon", 2.5), ("noise", -1), ("noise", np.inf), ("Q", "text")],
)  # fmt: skip
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        ami.LQR(**{"A": np.eye(2), "B": np.ones((2, 1)), "Q": np.eye(2), "R": np.eye(1), name: value})


def test_logging_does_without_exact_values_that_would_not_fit(tmp_path):
    eye = np.eye(1000)
    env = ami.LQR(eye / 2, eye[:, :1], eye, [[1]], horizon=300)
    assert not ami.Trainer(env, [eye[:1]], ami.AMI(), log_dir=tmp_path).regret
    with pytest.raises(ValueError, match="GiB"):
        env.value_class([eye[:1]])
