"""A regulator, controllers for it, and the plain loops that serve as references."""

import functools
import itertools

import casadi
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from simple_pid import PID

import torch_ami as ami


class Regulator(gym.Env):
    """x += action + load, with reward -x^2. It never terminates."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,), np.float64), Box(-100, 100, (1,), np.float64)

    def __init__(self, initial_state=1.0, load=0.25):
        self.initial_state, self.load = initial_state, load

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.initial_state
        return np.array([self.state]), {}

    def step(self, action):
        self.state += np.asarray(action).item() + self.load
        return np.array([self.state]), -(self.state**2), False, False, {}


class PIWithoutReset:
    def __init__(self):
        self.setpoint, self.gains, self.integral = 0.0, np.array([0.5, 0.1]), 0.0

    def __call__(self, observation, dt=1.0):
        error = self.setpoint - observation[0]
        self.integral += self.gains[1] * error * dt
        return self.gains[0] * error + self.integral


class PI(PIWithoutReset):
    def reset(self):
        self.integral = 0.0


class OptiController:
    """One-step MPC with a penalty on the change of action. The last action is stored inside a `casadi.Opti`."""

    def __init__(self):
        self.opti = casadi.Opti("conic")
        self.action, self.state, self.last_action = self.opti.variable(), self.opti.parameter(), self.opti.parameter()
        self.opti.minimize((self.state + self.action) ** 2 + 4 * (self.action - self.last_action) ** 2)
        self.opti.solver("qrqp", {"print_header": False, "print_iter": False, "print_info": False})
        self.opti.set_value(self.last_action, 0.0)

    def __call__(self, observation):
        self.opti.set_value(self.state, observation[0])
        action = float(self.opti.solve().value(self.action))
        self.opti.set_value(self.last_action, action)
        return action


class ResettableOptiController(OptiController):
    def reset(self):
        self.opti.set_value(self.last_action, 0.0)


def generate_pi_actions():
    controller, action = PI(), None
    while True:
        action = controller((yield action))


class GeneratorController:
    def __init__(self):
        self.reset()

    def reset(self):
        self.generator = generate_pi_actions()
        next(self.generator)

    def __call__(self, observation):
        return self.generator.send(observation)


def make_generator_policy():
    generator = generate_pi_actions()
    next(generator)
    return generator.send


def make_cycle_policy():
    actions = itertools.cycle([-0.5, 0.25])
    return lambda x: next(actions)


def make_pid(**options):
    return PID(0.5, 0.1, 0.05, sample_time=None, **options)


def wrap_pid(pid):
    return lambda x: pid(x[0], dt=1.0)


WRAPPERS = {
    "object": lambda controller: controller,
    "method": lambda controller: controller.__call__,
    "lambda": lambda controller: lambda x: controller(x),
    "partial": lambda controller: functools.partial(controller),
}


def make_agent(policies, horizon=10, **options):
    return ami.Online(Regulator.observation_space, Regulator.action_space, policies, horizon=horizon, **options)


def make_switching_policy(base_policy):
    return make_agent({"only": base_policy}).result().policy


def make_online_step(agent):
    """Returns `act(observation, step)` for a system that never stops."""

    def act(observation, step):
        if step:
            agent.observe(observation, -(observation[0] ** 2), False, False)
        return agent.act(observation)

    return act


def make_predict_step(policy, env_count=1):
    """Returns `act(observation, step)`, which gives all `env_count` environments the same observation."""
    state = None

    def act(observation, step):
        nonlocal state
        actions, state = policy.predict(np.tile(observation, (env_count, 1)), state, np.full(env_count, step == 0))
        np.testing.assert_allclose(actions, np.tile(actions[0], (env_count, 1)), atol=1e-9)
        return actions[0]

    return act


def make_plain_step(policy):
    return lambda observation, step: policy(observation)


def simulate_states(act, step_count, events=None, initial_state=1.0):
    """Returns the state after each step. `events` maps a step to a function that is called before it."""
    env, states = Regulator(initial_state), []
    observation, _ = env.reset()
    for step in range(step_count):
        if events and step in events:
            events[step]()
        observation, *_ = env.step(act(observation, step))
        states.append(observation[0])
    return np.array(states)


def compute_plain_return(policy, horizon):
    return -(simulate_states(make_plain_step(policy), horizon) ** 2).sum()
