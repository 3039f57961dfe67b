import math
from typing import ClassVar

import numpy as np
import pytest
import torch
from helpers import WALKERS, fit, generator, walk
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_ami as ami
from torch_ami.oracles.ridge import ridge

CLASS = ami.conformance_class()
ORACLES = {
    "enumerated": lambda: ami.EnumeratedOracle(CLASS),
    "enumerated list": lambda: ami.EnumeratedOracle(list(CLASS)),
    "enumerated function": lambda: ami.EnumeratedOracle(lambda rows: CLASS(rows), eta=0.01),
    "vovk": lambda: ami.EnumeratedOracle(CLASS, rule="vovk", bounds=(-10, 10)),
    "least squares": ami.LeastSquaresOracle,
    "own features": lambda: ami.LeastSquaresOracle(lambda rows: rows**2),
    "table": ami.TableOracle,
    "neural": ami.NeuralOracle,
    "neural by pair": lambda: ami.NeuralOracle(per_step=True),
    "neural by policy": lambda: ami.NeuralOracle(per_step=False),
    "neural without replay": lambda: ami.NeuralOracle(replay=0),
    "neural with little replay": lambda: ami.NeuralOracle(replay=300),
    "own module": lambda: ami.NeuralOracle(lambda i, o: nn.Sequential(nn.Linear(i, 32), nn.Tanh(), nn.Linear(32, o))),
}


def started(oracle, horizon=1, policies=1, categories=(0,)):
    oracle.setup(ami.Spec(horizon, tuple("abcdef"[:policies]), categories), generator())
    return oracle


def samples(rows, returns, step=0, policy=0):
    index = torch.zeros(len(rows), dtype=torch.int64)
    return ami.Samples(rows, index + step, index + policy, torch.as_tensor(returns, dtype=torch.float64))


@pytest.mark.parametrize("name", ORACLES)
def test_conformance(name):
    ami.check_oracle(ORACLES[name], discrete=name == "table")


def test_conformance_catches_broken_oracles():
    class Forgetful(ami.LeastSquaresOracle):
        saved: ClassVar = {"model": "model"}

    class Idle(ami.TableOracle):
        def update(self, samples):
            pass

    with pytest.raises(AssertionError, match="must hold all state"):
        ami.check_oracle(Forgetful)
    with pytest.raises(AssertionError, match="must learn"):
        ami.check_oracle(Idle, discrete=True)


def adversarial_regret(seed, size, **options):
    """Against outcomes in [-1, 2] that are as far as possible from each prediction, or else random."""
    rng = np.random.default_rng(seed)
    advice = torch.tensor(np.clip(rng.uniform(-3, 4, (150, size)), -1, 2))
    oracle = started(ami.EnumeratedOracle(lambda rows: advice[rows[:, 0].long()], **options))
    ours, theirs = 0.0, torch.zeros(size)
    for t in range(len(advice)):
        row = torch.tensor([[float(t)]])
        guess = float(oracle.predict(row, 0))
        outcome = (-1.0 if guess > 0.5 else 2.0) if seed % 3 else float(advice[t, 0])
        ours, theirs = ours + (guess - outcome) ** 2, theirs + (advice[t] - outcome) ** 2
        oracle.update(samples(row, [outcome]))
    return ours - float(theirs.min())


@given(st.integers(0, 10**6), st.integers(2, 40))
def test_regret_bounds(seed, size):
    unit = 3**2 * math.log(size)
    assert adversarial_regret(seed, size, bounds=(-1, 2)) <= 2 * unit
    assert adversarial_regret(seed, size, bounds=(-1, 2), rule="vovk") <= unit / 2
    assert adversarial_regret(seed, size) <= 2 * unit  # not proven for the adaptive rate, but expected


def test_weights_are_exponential_in_the_loss():
    oracle = started(ami.EnumeratedOracle([lambda x: x[:, 0], lambda x: 2 * x[:, 0]], eta=0.5))
    oracle.update(samples(torch.tensor([[1.0], [2.0]]), [1, 3]))
    np.testing.assert_allclose(oracle.weights[0, 0], torch.tensor([-0.5, -1.0]).softmax(0), rtol=1e-6)
    oracle.update(samples(torch.tensor([[1e9]]), [1e9]))
    assert oracle.weights[0, 0].tolist() == [1, 0]


def test_least_squares_matches_numpy():
    rows, oracle = (
        torch.randn(50, 3, generator=generator()).double(),
        ami.LeastSquaresOracle("linear", ridge=1e-12),
    )
    returns = rows.sum(1).sin() + 1e6
    started(oracle, categories=(0, 0, 0))
    for part in (slice(0, 1), slice(1, 20), slice(20, 50)):
        oracle.update(samples(rows[part], returns[part]))
    design = np.c_[rows, np.ones(50)]
    np.testing.assert_allclose(
        oracle.predict(rows, 0)[:, 0], design @ np.linalg.lstsq(design, returns.numpy())[0], atol=1e-6
    )


def test_a_table_gives_means():
    oracle = started(ami.TableOracle(), policies=2, categories=(5,))
    oracle.update(samples(torch.tensor([[3.0], [3.0], [1.0]]), [1, 2, 6]))
    assert oracle.predict(torch.tensor([[3.0], [1.0], [0.0]]), 0).tolist() == [[1.5, 3], [6, 3], [3, 3]]


@pytest.mark.parametrize("replay", [None, 0])
def test_an_update_leaves_other_pairs_alone(replay):
    oracle, rows = (
        started(ami.NeuralOracle(per_step=True, replay=replay), 2, 2),
        torch.randn(8, 1, generator=generator()),
    )

    def state():
        adam = oracle.fit.optimiser
        return torch.cat([oracle.model.networks.weights, adam.weights, adam.first, adam.second, adam.steps], 1)

    for step, policy in np.ndindex(2, 2):
        oracle.update(samples(rows, rows[:, 0] ** 2, step, policy))
    before, values = state(), oracle.predict(rows, 1)
    oracle.update(samples(rows * 3, rows[:, 0], 1, 0))
    assert (state() != before).any(1).tolist() == [False, False, True, False]
    assert torch.equal(oracle.predict(rows, 1)[:, 1], values[:, 1])


def test_stacked_training_matches_a_plain_module():
    module, rows = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)), torch.tensor([[-1.0], [1.0]])
    oracle = started(ami.NeuralOracle(module, replay=0, learning_rate=0.01), policies=2)
    adam = torch.optim.Adam(module.parameters(), 0.01, betas=(0.9, 0.99))
    for _ in range(10):  # these rows and returns are already standard
        oracle.update(samples(rows, [1, -1], policy=1))
        adam.zero_grad()
        nn.functional.mse_loss(module(rows), -rows).backward()
        adam.step()
    np.testing.assert_allclose(oracle.predict(rows, 0)[:, 1], module(rows).detach()[:, 0], atol=1e-5)


def test_replay_is_bounded():
    oracle = started(ami.NeuralOracle(per_step=True, replay=10, effort=0.01))
    for first in (0, 7, 14):
        oracle.update(samples(torch.arange(first, first + 7.0)[:, None], [0] * 7))
    assert sorted(oracle.fit.replay.columns[1].flatten().tolist()) == list(range(11, 21))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ami.EnumeratedOracle([]), "value_class is empty"),
        (lambda: ami.EnumeratedOracle(CLASS, rule="vovk"), "needs bounds"),
        (lambda: ami.EnumeratedOracle(CLASS, eta=math.nan), "eta must"),
        (lambda: ami.EnumeratedOracle(CLASS, bounds=(1, 0)), "bounds"),
        (lambda: started(ami.EnumeratedOracle(CLASS)), "value_class is for observations of shape"),
        (lambda: started(ami.EnumeratedOracle(lambda rows: rows[:, 0])), "value_class must map"),
        (lambda: started(ami.TableOracle()), "needs discrete observations"),
        (lambda: started(ami.NeuralOracle(nn.Linear(3, 1))), r"network must map \(N, 1\) to \(N, 1\)"),
        (lambda: ami.NeuralOracle(learning_rate=-1), "learning_rate must"),
        (lambda: started(ami.NeuralOracle(replay=10**6), categories=(0,) * 30_000), "GiB.*Lower replay="),
        (lambda: started(ami.NeuralOracle(width=4096, per_step=True), 1000, 6), "GiB.*smaller network"),
        (
            lambda: started(ami.EnumeratedOracle(lambda x: x.expand(-1, 10**6)), 1000, 6),
            "GiB.*smaller value_class",
        ),
        (lambda: started(ami.LeastSquaresOracle(), 100, 6, (0,) * 256), "GiB.*fewer features"),
    ],
)
def test_bad_or_oversized_requests_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_trainer_refuses_an_oracle_that_is_shared_or_gives_nan():
    class Broken(ami.LeastSquaresOracle):
        def predict(self, observations, step):
            return super().predict(observations, step) * math.nan

    oracle = ami.LeastSquaresOracle()
    first, second = (ami.Trainer(*ami.LQR.paper(), ami.AMI(oracle), progress=False) for _ in range(2))
    with pytest.raises(ValueError, match="Give each its own"):
        first.run(10)
    assert len(second.run(10).returns) == 10
    with pytest.raises(ValueError, match="oracle predicts NaN"):
        ami.fit(*ami.LQR.paper(), oracle=Broken(), progress=False)


@pytest.mark.parametrize("per_step", [True, False])
def test_looked_up_categories_match_one_hot_inputs(per_step):
    oracle = started(ami.NeuralOracle(per_step=per_step, effort=0.1), categories=(70, 0, 3))
    rows = torch.tensor([[69, 0.5, 0], [2, -1, 2]])
    oracle.update(samples(rows, [1, 2]))
    networks, inputs = oracle.model.networks, oracle.model.inputs(rows, torch.ones(2, 1))
    flags = torch.cat([nn.functional.one_hot(rows[:, i].long(), n) for i, n in ((0, 70), (2, 3))], 1)
    looked_up, networks.body.trunk.lookups = networks(inputs), 0
    torch.testing.assert_close(looked_up, networks(torch.cat([inputs[..., :-2], flags[None]], -1)))
    assert looked_up[0, 0] != looked_up[0, 1]


def test_a_users_oracle_may_have_an_attribute_called_model():
    class Wrapping:
        def __init__(self):
            self.model, inner = "anything", ami.LeastSquaresOracle()
            self.inner = inner

        def __getattr__(self, name):
            if name not in ("setup", "predict", "update", "state_dict", "load_state_dict"):
                raise AttributeError(name)
            return getattr(self.inner, name)

    ours, plain = (
        fit(walk, WALKERS, method="ami", oracle=x, episodes=20) for x in (Wrapping(), ami.LeastSquaresOracle())
    )
    assert (ours.policy.values(np.ones((1, 2)), 0) == plain.policy.values(np.ones((1, 2)), 0)).all()


@pytest.mark.parametrize("method", ["auto", "lookahead"])
def test_a_network_that_gives_nan_is_an_error(method):
    class Broken(nn.Linear):
        def forward(self, x):
            return super().forward(x).log()

    with pytest.raises(ValueError, match="NaN or infinite values"):
        fit(walk, WALKERS, method=method, oracle=ami.NeuralOracle(Broken), episodes=30)


@pytest.mark.parametrize("method", ["auto", "ami", "maxiteration"])
@pytest.mark.usefixtures("short_training")
def test_fit_runs_with_another_default_dtype_and_in_inference_mode(method):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            for problem in ((walk, WALKERS), ami.LQR.paper(), ("FrozenLake-v1", [lambda x: 1, lambda x: 2])):
                result = fit(*problem, method=method, episodes=40)
                assert np.isfinite(ami.evaluate(problem[0], result.policy, 3)["switching"].mean)
    finally:
        torch.set_default_dtype(torch.float32)


class Gated(nn.GRU):
    def forward(self, x):
        return super().forward(x[None])[0][0]


class Attending(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
        self.head = nn.Linear(4 * inputs, outputs)

    def forward(self, x):
        return self.head(self.layers(x[..., None]).flatten(1))


@pytest.mark.parametrize("network", [Gated, Attending])
def test_recurrent_and_attention_networks_learn(network):
    oracle = ami.NeuralOracle(network, per_step=False, effort=0.1)
    policy = fit(walk, WALKERS, method="ami", oracle=oracle, episodes=12).policy
    assert np.ptp(policy.values(np.array([[-2.0, 0], [2, 0]]), 0)) > 0


def test_a_network_that_gives_a_tuple_is_refused():
    with pytest.raises(ValueError, match=r"network must map.*a tuple"):
        fit(walk, WALKERS, oracle=ami.NeuralOracle(nn.GRU))


@given(st.integers(0, 10**6))
def test_ridge_matches_the_plain_formulas(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(12, 5))
    y = x @ rng.normal(size=5) + rng.random() * rng.normal(size=12)

    def surprise(penalty):
        covariance = np.eye(12) + x @ x.T / penalty
        return 12 * np.log(y @ np.linalg.solve(covariance, y)) + np.linalg.slogdet(covariance)[1]

    precision = x.T @ x + min(10.0 ** np.arange(-2, 3), key=surprise) * np.eye(5)
    data = torch.tensor(np.c_[x, y])
    weights, roots = ridge((data.T @ data)[None], torch.tensor([[12]]))
    np.testing.assert_allclose(weights[0], np.linalg.solve(precision, x.T @ y), atol=1e-6)
    product = (roots[0] @ roots[0].T).numpy() @ precision
    np.testing.assert_allclose(product, product[0, 0] * np.eye(5), atol=1e-8)


def test_a_pairs_first_samples_are_fitted_however_few():
    oracle, rows = started(ami.NeuralOracle(effort=0.1), policies=2), torch.randn(500, 1, generator=generator())
    oracle.update(samples(rows, rows[:, 0]))
    oracle.update(samples(rows[:8], rows[:8, 0] + 5, policy=1))
    assert float(oracle.predict(rows, 0).diff().mean()) == pytest.approx(5, rel=0.2)
