"""Stateful controllers in `Online`, `act` and `predict`, compared with plain loops."""

import copy
import gc
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from controllers import (
    PI,
    WRAPPERS,
    PIWithoutReset,
    Regulator,
    compute_plain_return,
    make_agent,
    make_online_step,
    make_pid,
    make_plain_step,
    make_predict_step,
    make_switching_policy,
    simulate_states,
    wrap_pid,
)
from helpers import fit
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch import nn

import torch_ami as ami

pytestmark = pytest.mark.usefixtures("short_training")

DRIVERS = {
    "online": lambda policy: make_online_step(make_agent({"only": policy})),
    "act": lambda policy: make_switching_policy(policy).act,
    "predict": lambda policy: make_predict_step(make_switching_policy(policy)),
    "vector predict": lambda policy: make_predict_step(make_switching_policy(policy), 3),
}
DUPLICATORS = {"deepcopy": copy.deepcopy, "cloudpickle": lambda value: pickle.loads(cloudpickle.dumps(value))}
PI_CHANGES = {
    "setpoint": lambda pi: setattr(pi, "setpoint", pi.setpoint + 1),
    "new gains": lambda pi: setattr(pi, "gains", np.array([0.3, 0.2])),
    "gains in place": lambda pi: pi.gains.fill(0.25),
    "zero integral": lambda pi: setattr(pi, "integral", 0.0),
    "add to integral": lambda pi: setattr(pi, "integral", pi.integral + 1),
    "reset": PI.reset,
}


def check_changes(make_controller, wrap, driver, changes, step_count=26):
    """Applies `changes`, by step, to one controller in a plain loop and to another under `driver`."""
    trajectories = []
    for make_step in (make_plain_step, driver):
        controller = make_controller()
        events = {step: partial(change, controller) for step, change in changes.items()}
        trajectories.append(simulate_states(make_step(wrap(controller)), step_count, events))
    assert_allclose(trajectories[1], trajectories[0], atol=1e-6)


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("controller_class", [PI, PIWithoutReset])
def test_changes_to_a_controller_take_effect_at_the_next_step(controller_class, wrapper, driver):
    changes = dict(zip((2, 5, 10, 13, 19, 22), PI_CHANGES.values(), strict=True))
    check_changes(controller_class, WRAPPERS[wrapper], DRIVERS[driver], changes)


@given(
    st.sampled_from([PI, PIWithoutReset]),
    st.sampled_from(list(WRAPPERS)),
    st.dictionaries(st.integers(0, 25), st.sampled_from(list(PI_CHANGES))),
)
def test_act_matches_a_plain_loop_under_any_changes(controller_class, wrapper, names):
    changes = {step: PI_CHANGES[name] for step, name in names.items() if step or controller_class is PIWithoutReset}
    check_changes(controller_class, WRAPPERS[wrapper], DRIVERS["act"], changes)


@pytest.mark.parametrize("driver", DRIVERS)
def test_changes_to_a_simple_pid_take_effect_at_the_next_step(driver):
    changes = {
        1: lambda pid: setattr(pid, "setpoint", 2),
        4: lambda pid: setattr(pid, "tunings", (0.3, 0.2, 0)),
        7: lambda pid: setattr(pid, "output_limits", (-0.3, 0.1)),
        9: lambda pid: setattr(pid, "auto_mode", False),
        12: lambda pid: pid.set_auto_mode(True, last_output=-0.2),
        20: lambda pid: pid.reset(),
    }
    check_changes(partial(make_pid, starting_output=-0.8), wrap_pid, DRIVERS[driver], changes)


@pytest.mark.parametrize("driver", DRIVERS)
def test_changes_to_weights_and_gain_matrices_take_effect_at_the_next_step(driver):
    module, matrix = nn.Linear(1, 1, bias=False).double(), np.array([[0.5]], np.float32)
    nn.init.constant_(module.weight, -0.5)
    gain = np.array([0.5])
    expected = simulate_states(lambda x, step: -gain * x, 8, {4: partial(gain.fill, 0.25)})
    for policy, change in ((module, partial(module.weight.data.fill_, -0.25)), (matrix, partial(matrix.fill, 0.25))):
        assert_allclose(simulate_states(DRIVERS[driver](policy), 8, {4: change}), expected)


@pytest.mark.parametrize("controller_class", [PI, PIWithoutReset])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_loaded_policy_and_its_original_share_settings_but_not_state(controller_class, wrapper, tmp_path):
    controller = controller_class()
    policies = {"only": WRAPPERS[wrapper](controller)}
    original = make_switching_policy(policies["only"])
    simulate_states(original.act, 30)
    original.save(tmp_path / "policy.pt")
    loaded, references = ami.load(tmp_path / "policy.pt", policies), (PI(), PI())
    for step in range(20):
        if step in (0, 18):
            for instance in (controller, *references):
                instance.setpoint += 1
        for policy, reference, x in zip((loaded, original), references, ([1.5], [-3.0]), strict=True):
            assert_allclose(policy.act(np.array(x), step), reference(x))


@pytest.mark.parametrize("method", ["auto", "ami", "lookahead", "maxiteration"])
@pytest.mark.parametrize("make_policy", [PI, PIWithoutReset, lambda: wrap_pid(make_pid())])
def test_a_cut_between_episodes_resets_nothing(method, make_policy):
    act = make_online_step(make_agent({"only": make_policy()}, horizon=5, method=method))
    assert_allclose(simulate_states(act, 80), simulate_states(make_plain_step(make_policy()), 80), atol=1e-12)


@pytest.mark.parametrize("method", ["auto", "ami"])
def test_a_live_controller_is_reset_only_when_it_takes_over(method):
    controllers, log = {"first": PI(), "second": PI()}, []
    agent = make_agent({name: lambda x, name=name: controllers[name](x) for name in controllers}, 5, method=method)
    act, reference, switch_count = make_online_step(agent), PI(), 0
    for step, x in enumerate(np.random.default_rng(0).normal(size=(150, 1))):
        action = act(x, step)
        if log and log[-1] != agent.acting:
            reference.reset()
            switch_count += 1
        log.append(agent.acting)
        assert_allclose(action, reference(x))
        assert controllers[agent.acting].integral == reference.integral
    assert switch_count > 3


def test_a_log_that_two_controllers_share_gets_every_entry():
    log = []

    class LoggingPI(PI):
        def __call__(self, observation):
            log.append(observation[0])
            return super().__call__(observation)

    states = simulate_states(make_online_step(make_agent([LoggingPI(), LoggingPI()], 5)), 40)
    assert log == [1.0, *states[:-1]]


@pytest.mark.parametrize("starting_output", [-0.8, 0.3])
def test_starting_output_applies_to_every_episode(starting_output):
    pid = make_pid(starting_output=starting_output)
    expected = simulate_states(make_plain_step(wrap_pid(copy.deepcopy(pid))), 10)
    policy = make_switching_policy(wrap_pid(pid))
    for _ in range(2):
        for result in (ami.evaluate(Regulator, policy, 4, horizon=10).returns["only"],
                       fit(Regulator, [wrap_pid(pid)], horizon=10, episodes=3).returns):  # fmt: skip
            assert_allclose(result, -(expected**2).sum())
        assert_allclose(simulate_states(policy.act, 10), expected)


def test_left_over_state_of_a_used_pid_is_reset():
    pid = make_pid()
    pid(5.0, dt=1.0)
    returns = ami.evaluate(Regulator, [wrap_pid(pid)], 2, horizon=10).returns["policy_0"]
    assert_allclose(returns, compute_plain_return(wrap_pid(make_pid()), 10))


class MovingAverage:
    """Has no `reset()`, and both modifies and replaces its list."""

    def __init__(self):
        self.window = [0.0]

    def __call__(self, observation):
        self.window.append(observation[0])
        self.window = self.window[-3:]
        return -0.2 * sum(self.window)


@pytest.mark.parametrize("controller_class", [PI, PIWithoutReset, MovingAverage])
@pytest.mark.parametrize("wrapper", ["object", "lambda"])
def test_evaluation_during_a_live_run_is_right_and_leaves_the_controller_alone(controller_class, wrapper):
    policy = WRAPPERS[wrapper](controller_class())
    agent = make_agent({"only": policy})

    def evaluate():
        for policies in (agent.result().policy, {"only": policy}):
            returns = ami.evaluate(Regulator, policies, 3, horizon=6).returns["only"]
            assert_allclose(returns, compute_plain_return(controller_class(), 6))

    states = simulate_states(make_online_step(agent), 30, {3: evaluate, 24: evaluate})
    assert_allclose(states, simulate_states(make_plain_step(controller_class()), 30))


@pytest.mark.parametrize("controller_class", [PI, PIWithoutReset, MovingAverage])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("duplicator", DUPLICATORS)
@pytest.mark.parametrize("used_step_count", [0, 1, 3, 20])
def test_a_used_policy_and_its_copy_both_continue(controller_class, wrapper, duplicator, used_step_count):
    original = make_switching_policy(WRAPPERS[wrapper](controller_class()))
    reference = controller_class()
    for step in range(used_step_count):
        assert_allclose(original.act(np.ones(1), step), reference([1.0]))
    policies, references = (original, DUPLICATORS[duplicator](original)), [reference, copy.deepcopy(reference)]
    for step in [*range(used_step_count, used_step_count + 3), 0, 1, 2]:
        references = [controller_class(), controller_class()] if step == 0 else references
        for policy, reference, x in zip(policies, references, ([2.0], [-1.0]), strict=True):
            assert_allclose(policy.act(np.array(x), step), reference(x))


GLOBAL_PID = make_pid()


def call_global_pid(observation):
    return GLOBAL_PID(observation[0], dt=1.0)


@pytest.mark.parametrize("duplicator", DUPLICATORS)
def test_copies_that_share_a_global_controller_both_continue(duplicator):
    original, reference = make_switching_policy(call_global_pid), make_pid()
    for step in range(3):
        assert_allclose(original.act(np.ones(1), step), reference(1.0, dt=1.0))
    policies, references = (original, DUPLICATORS[duplicator](original)), (reference, copy.deepcopy(reference))
    for step in range(3, 6):
        for policy, reference, x in zip(policies, references, (2.0, -1.0), strict=True):
            assert_allclose(policy.act(np.array([x]), step), reference(x, dt=1.0))


class RecurrentModule(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.hidden = nn.GRUCell(1, 1).double(), None

    def reset(self):
        self.hidden = None

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        return self.hidden


@pytest.mark.parametrize("driver", DRIVERS)
def test_changes_to_a_recurrent_module_take_effect_at_the_next_step(driver):
    def make_events(module):
        return {3: partial(module.cell.weight_hh.data.fill_, 0.5), 20: module.reset}

    module, reference = RecurrentModule(), RecurrentModule()
    expected = simulate_states(lambda x, step: reference(torch.tensor(x)[None]).item(), 24, make_events(reference))
    assert_allclose(simulate_states(DRIVERS[driver](module), 24, make_events(module)), expected)


class RateLimitedPI(PI):
    """Its calls modify `setpoint`, which `reset()` does not restore."""

    def __call__(self, observation):
        self.setpoint *= 0.99
        return super().__call__(observation)


def test_a_setting_that_calls_modify_carries_over_to_the_next_episode():
    controller, reference = RateLimitedPI(), RateLimitedPI()
    agent, x = make_agent({"only": controller}), np.ones(1)
    for step in range(50):
        if step in (1, 27):
            controller.setpoint = reference.setpoint = float(step)
        assert_allclose(agent.act(x), reference(x))
        agent.observe(x, 0.0, False, step % 10 == 9)
        if step % 10 == 9:
            reference.reset()


def test_a_lambda_may_call_a_stateless_switching_policy():
    inner = make_switching_policy(lambda x: -0.5 * x)
    returns = ami.evaluate(Regulator, [lambda x: inner.act(x, 0)], 3, horizon=6).returns["policy_0"]
    assert_allclose(returns, compute_plain_return(lambda x: -0.5 * x, 6))


def test_a_used_result_can_be_copied_and_its_pickle_has_no_visits(tmp_path):
    result = fit(Regulator, {"pi": PI(), "gain": np.array([[0.5]])}, horizon=5, episodes=40)
    simulate_states(result.policy.act, 3)
    duplicate, restored = copy.deepcopy(result), pickle.loads(pickle.dumps(result))
    expected = result.policy.act(np.ones(1), 3)
    for other in (duplicate, restored):
        assert str(other) == str(result) and other.policy.act(np.ones(1), 3) == expected
    assert restored.policy.visits is None and torch.equal(duplicate.policy.visits.rows, result.policy.visits.rows)
    result.policy.save(tmp_path / "policy.pt")
    assert torch.load(tmp_path / "policy.pt")["visits"] is None


@pytest.mark.parametrize("controller_class", [PI, PIWithoutReset])
def test_a_controller_is_freed_after_live_use(controller_class):
    controller = controller_class()
    simulate_states(make_switching_policy(controller).act, 5)
    reference = weakref.ref(controller)
    del controller
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("make_policy", [PI, PIWithoutReset, lambda: wrap_pid(make_pid())])
def test_each_thread_has_its_own_episode(make_policy):
    policy, barrier = make_switching_policy(make_policy()), threading.Barrier(2, timeout=60)

    def run_episode(initial_state):
        return simulate_states(policy.act, 20, dict.fromkeys(range(20), barrier.wait), initial_state)

    with ThreadPoolExecutor(2) as executor:
        for initial_state, states in zip((1, -4), executor.map(run_episode, (1.0, -4.0)), strict=True):
            assert_allclose(states, simulate_states(make_plain_step(make_policy()), 20, None, initial_state))


def test_threads_may_take_turns_in_one_episode_but_not_then_run_two():
    policy, expected = make_switching_policy(PI()), simulate_states(make_plain_step(PI()), 7)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        executors, generator = (first, second), random.Random(0)
        for _ in range(3):
            states = simulate_states(lambda *call: generator.choice(executors).submit(policy.act, *call).result(), 7)
            assert_allclose(states, expected)
    with pytest.raises(RuntimeError, match=r"another thread.*copy.deepcopy\(policy\)"):
        policy.act(np.ones(1), 3)


def test_live_use_does_not_set_the_global_generators(monkeypatch):
    act = make_switching_policy(wrap_pid(make_pid())).act
    for module, name in ((random, "seed"), (random, "setstate"), (np.random, "seed"), (np.random, "set_state")):
        monkeypatch.setattr(module, name, None)
    assert_allclose(simulate_states(act, 10), simulate_states(make_plain_step(wrap_pid(make_pid())), 10))


@pytest.mark.parametrize("controller_class", [PI, PIWithoutReset])
def test_probes_consume_no_noise_of_a_stochastic_controller(controller_class):
    def add_noise(controller):
        return lambda x: controller(x) + np.random.normal()

    act = make_switching_policy(add_noise(controller_class())).act
    simulate_states(act, 3)  # the call that reveals the state is repeated
    np.random.seed(0)
    states = simulate_states(act, 10)
    np.random.seed(0)
    assert_allclose(states, simulate_states(make_plain_step(add_noise(controller_class())), 10))


def test_a_bfloat16_module_is_a_policy():
    module = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.constant_(module.weight, -0.5)
    expected = compute_plain_return(lambda x: module(torch.tensor(x).bfloat16()).item(), 5)
    assert_allclose(fit(Regulator, [module], horizon=5, episodes=3).returns, expected)
    assert make_switching_policy(module).act(np.ones(1), 0) == -0.5


@pytest.mark.parametrize("env_count", [1, 3])
@pytest.mark.parametrize("as_list", [False, True])
def test_predict_takes_the_info_of_a_vector_environment(env_count, as_list):
    def select_last_valid(state, info):
        assert set(info) == {"prob", "action_mask"}
        return int(np.nonzero(info["action_mask"])[0][-1])

    env = gym.make_vec(next(name for name in gym.registry if name.startswith("Taxi")), env_count, "sync")
    observations, info = env.reset(seed=0)
    infos = [{"prob": 1.0, "action_mask": mask} for mask in info["action_mask"]]
    agent = ami.Online(env.single_observation_space, env.single_action_space, [select_last_valid], horizon=5)
    actions, _ = agent.result().policy.predict(observations, info=infos if as_list else info)
    assert actions.tolist() == [select_last_valid(None, own) for own in infos]


def test_vector_info_omits_masked_keys_and_a_plain_dict_is_not_split():
    policy = make_switching_policy(lambda x, info: info.get("limits", {"high": [9.0]})["high"][0])
    limits = {"high": np.array([[1.0], [0.0]]), "_high": np.array([True, False])}
    info = {"limits": limits, "_limits": np.array([True, False])}
    assert policy.predict(np.zeros((2, 1)), info=info)[0].tolist() == [[1], [9]]
    assert policy.predict(np.zeros((1, 1)), info={"limits": {"high": np.array([3.0])}})[0].tolist() == [[3]]
