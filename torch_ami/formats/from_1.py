"""Format 1 to format 2. It converts plain data, and its constants are format 1's for ever."""

import ast
import math
from typing import Any

import torch

from torch_ami.core import spaces
from torch_ami.core.encoding import Encoder
from torch_ami.core.state import ANY
from torch_ami.formats.race_1 import winners

type Data = dict[str, Any]

_TAGS = {
    "Auto": "auto",
    "AMI": "ami",
    "Lookahead": "lookahead",
    "MaxIteration": "maxiteration",
    "NeuralOracle": "neural",
    "EnumeratedOracle": "enumerated",
    "LeastSquaresOracle": "least-squares",
    "TableOracle": "table",
    "GymEnv": "gymnasium",
    "LQR": "lqr",
    "TabularMDP": "tabular",
    "LowerBoundTree": "tree",
    "FixedDistribution": "fixed",
    "StartSequence": "sequence",
    "ShiftingDistribution": "shifting",
    "AdaptiveAdversary": "adaptive",
}
_PROBLEM = ("policies", "named", "horizon", "observation_space", "action_space", "tensors")
_UNRECORDED = {"masks": False, **dict.fromkeys(("digests", "feature_names", "min_dwell", "switch_cost", "guarded"))}
_NEURAL_SETTINGS = ("network", "width", "per_step", "replay", "learning_rate", "effort")
_WIDTHS = {"pair": 32, "policy": 64, "joint": 64}
_LONG_HORIZON, _SPARSE, _WIDENING = 16, 32, 0.5
_TRACE, _LONG_DISCOUNT = 0.7, 0.995  # lookahead's defaults
_GOES_ON = 0  # in a replay's last column; anything else closes an episode
_CHUNK = 64  # stored episodes in one piece of the backlog


def migrate(content: Data) -> Data:
    converted = _policy(content) if content["torch_ami"] == "policy" else _checkpoint(content)
    return {"torch_ami": content["torch_ami"], "format": 2, **converted}


def _policy(old: Data) -> Data:
    problem = {key: old[key] for key in _PROBLEM} | _UNRECORDED
    oracle = old["oracle"] | {"type": _TAGS.get(old["oracle"]["type"], old["oracle"]["type"])}
    model = _model(problem, oracle, old["selector"]["model"], old["discount"])
    selector = {"oracle": oracle, "model": model, "state": old["selector"]["model"], "fixed": old["selector"]["fixed"]}
    return {"problem": problem, "selector": selector | {"excluded": []}, "visits": None}


def _model(problem: Data, oracle: Data, state: Data, discount: float | None) -> Data:
    """`discount` is None for base policies' values. `oracle` needs to hold only a neural one's settings."""
    if "per_step" not in oracle or "networks" not in state:
        return {"type": "oracle", "attribute": "model"}
    per_step = problem["horizon"] <= _LONG_HORIZON if oracle["per_step"] is None else oracle["per_step"]
    layout = "joint" if discount is not None else "pair" if per_step else "policy"
    sizes = [size for size in Encoder(spaces.rebuild(problem["observation_space"])).categories if size]
    return {
        "type": "networks",
        "layout": layout,
        "width": oracle["width"] or _WIDTHS[layout],
        "gated": layout != "joint",
        "lookups": oracle["network"] is None and sum(sizes) >= _SPARSE * len(sizes),
        "discount": 1.0 if discount is None else discount,
        "widening": _WIDENING if layout == "joint" else 0.0,
    }


def _checkpoint(old: Data) -> Data:
    problem, trainer = old["problem"] | _UNRECORDED, old["trainer"]
    if not trainer["history"]["played"]:  # it failed at once, and a new run may take its folder
        return {"history": trainer["history"]}
    settings = {key: _tagged(key, text) for key, text in old["settings"].items()}
    settings["env.described"] = ANY  # these arguments were not recorded
    learner, contest, inherited = trainer["learner"], None, None
    method = ast.literal_eval(settings["method.type"])
    oracle = learner.get("ami", learner).get("oracle", {})
    _complete_networks(oracle, problem, settings, "method.ami" if method == "auto" else "method")
    if method == "lookahead":
        inherited = {"name": "lookahead", "selector": _lookaheads_rule(problem, settings, learner["values"])}
        learner = _lookahead(learner, problem)
        _open_defaults(settings, "method", problem)
    elif method == "auto":
        contest, inherited = _contest(problem, settings, trainer)
        practice = learner["practice"]
        steps = {"steps": sum(practice.values()), "ami_steps": practice["max-following"]}
        learner = {"ami": learner["ami"], "lookahead": _lookahead(learner["lookahead"], problem), **steps}
        _open_defaults(settings, "method.lookahead", problem)
    return {
        "problem": problem,
        "settings": settings,
        "limits": trainer["limits"],
        "batches": trainer["batches"],
        "history": _history(trainer["history"]),
        "learner": learner,
        "proposer": None,
        "memory": None,
        "contest": contest,
        "steward": None,
        "inherited": inherited,
        "driver": {"starts": trainer["starts"], "repeats": None},
    }


def _complete_networks(oracle: Data, problem: Data, settings: dict[str, str], method: str) -> None:
    """Format 1 kept no shape, and no doubt: each network's starts as that of its returns' mean."""
    if set(oracle) == {"model", "optimiser", "replay"}:
        scaling = oracle["model"]["scaling"]
        oracle["shape"] = _selector(problem, settings, method, oracle["model"], switching=False)["model"]
        oracle["variances"] = scaling["scale"].flatten().square() / scaling["count"].flatten().clamp(min=1)


def _history(old: Data) -> Data:
    unknown = {"switches": torch.full((old["played"],), math.nan), "stand_ins": torch.zeros(old["played"])}
    return old | {
        "columns": old["columns"] | {name: part.float() for name, part in unknown.items()},
        "habits": {},
        "changes": [],
    }


def _tagged(key: str, text: str) -> str:
    names_a_class = key in ("method.type", "env.type", "adversary.type") or key.endswith(".oracle.type")
    name = text.strip("'")
    return repr(_TAGS[name]) if names_a_class and name in _TAGS else text


def _open_defaults(settings: dict[str, str], prefix: str, problem: Data) -> None:
    """Format 1 does not say whether a value was asked for or was lookahead's default, so either may resume it."""
    defaults = {"trace": _TRACE, "discount": 1.0 if problem["horizon"] <= _LONG_HORIZON else _LONG_DISCOUNT}
    for name, default in defaults.items():
        if settings[f"{prefix}.{name}"] == repr(default):
            settings[f"{prefix}.{name}"] = ANY


def _selector(problem: Data, settings: dict[str, str], method: str, state: Data, switching: bool) -> Data:
    """A checkpoint's rule, from its model's `state`. Its oracle's settings are only text, under `method`."""
    texts = {name: settings.get(f"{method}.oracle.{name}") for name in ("type", *_NEURAL_SETTINGS)}
    known = texts["type"] in ("'neural'", "'table'")
    wanted = texts if known or "networks" in state else {}
    oracle = {name: ast.literal_eval(text) for name, text in wanted.items() if text is not None}
    discount = float(settings[f"{method}.discount"]) if switching else None
    model = _model(problem, oracle, state, discount)
    return {"oracle": oracle if known else None, "model": model, "state": state, "fixed": None, "excluded": []}


def _lookaheads_rule(problem: Data, settings: dict[str, str], values: Data) -> Data:
    if "model" in values:
        return _selector(problem, settings, "method", values["model"], switching=True)
    whole_oracle = {"type": "oracle", "attribute": None}
    return _selector(problem, settings, "method", values["oracle"], switching=True) | {"model": whole_oracle}


def _lookahead(old: Data, problem: Data) -> Data:
    """A new learner, with the stored steps to learn from."""
    backlog = _backlog(old["values"]["replay"], problem)
    return {"kind": None, "values": None, "rut": None, "backlog": backlog}


def _backlog(replay: Data, problem: Data) -> list[Data]:
    """The fields of `Episodes`. Actions were not kept, nor what followed an episode's last step."""
    if not replay["columns"]:
        return []
    oldest = replay["added"] % len(replay["columns"][0])
    rows, steps, choices, rewards, ends = (column.roll(-oldest, 0) for column in replay["columns"])
    lasts = (ends != _GOES_ON).nonzero()[:, 0]
    lasts = lasts[steps[lasts] <= lasts]  # the oldest episode may have lost its beginning
    actions = len(Encoder(spaces.rebuild(problem["action_space"])).categories)
    pieces = []
    for last in lasts.split(_CHUNK) if len(lasts) else ():
        lengths = steps[last] + 1
        offsets = torch.arange(int(lengths.max()))[:, None]
        index = torch.minimum(last - steps[last] + offsets, last)  # (T, N)
        pieces.append(
            {
                "observations": rows[index],
                "actions": torch.full((*index.shape, actions), math.nan),
                "choices": choices[index],
                "rewards": rewards[index] * (offsets < lengths),
                "lengths": lengths,
                "last": rows[last],
                "terminated": lengths < problem["horizon"],
                "truncated": lengths == problem["horizon"],
                "stateful": torch.zeros(len(problem["policies"]), dtype=torch.bool),
            }
        )
    return pieces


def _contest(problem: Data, settings: dict[str, str], trainer: Data) -> tuple[Data, Data]:
    """The referee's state, with the race's winner as its standing rule, and what is handed back meanwhile."""
    auto, history, bases = trainer["learner"], trainer["history"], len(problem["policies"])
    base, rule = winners(auto, bases)
    codes = list(range(bases))  # in the history, of each candidate
    if rule is None:
        oracle = auto["ami"]["oracle"]
        selector = _selector(problem, settings, "method.ami", oracle.get("model", oracle), switching=False)
        inherited = {"name": problem["policies"][base], "selector": selector | {"fixed": base}}
    else:
        name, saved = auto["rules"][rule - bases]
        switching = name.startswith("lookahead")
        method = "method.lookahead" if switching else "method.ami"
        inherited = {"name": name, "selector": _selector(problem, settings, method, saved["model"], switching)}
        codes.append(bases + history["rule_names"].index(name))
    record = _record(history, codes) | {"practice_steps": sum(auto["practice"].values())}
    referee = {
        "record": record,
        "promise": [0.0] * bases,
        "queue": [],
        "next_start": int(history["columns"]["trials"].max()) + 1,
        "round": None,
        "ruling": None if rule is None else {"rule": bases, "against": base, "claim": None},
        "loser": None,
        "over_limit": None,
        "guest": None,
        "learner_led": False,
        "looks": 0,
        "given_up": 0,
        "resting_until": 0,
        "round_steps": 0,
        "practice_at_last_round": record["practice_steps"],
    }
    contest = {
        "referee": referee,
        "rule_names": [] if rule is None else [inherited["name"]],
        "rules": [] if rule is None else [[bases, inherited["selector"]]],
        "rounds": len(auto["rules"]) // 2,
        "paired": True,
        "last_start": None,
    }
    return contest, inherited


def _record(history: Data, codes: list[int]) -> Data:
    columns = history["columns"]
    raced = columns["trials"] >= 0
    episodes, candidates = ((columns["rules"][:, None] == torch.tensor(codes)) & raced[:, None]).nonzero().T
    trials = {
        "candidates": candidates.clone(),
        "starts": columns["trials"][episodes].long(),
        "lengths": columns["lengths"][episodes].long(),
        "episodes": episodes.clone(),
        "returns": columns["returns"][episodes],
    }
    practice = {
        "returns": columns["returns"][~raced],
        "lengths": columns["lengths"][~raced].long(),
        "greedy": torch.zeros_like(raced[~raced]),
    }
    for own in (trials, practice):
        own |= {name: torch.zeros_like(own["returns"]) for name in ("charges", "breaches")}
    sizes = {"candidates": len(codes), "played": history["played"], "forgotten": [[0, 0] for _ in codes]}
    return sizes | {"trials": trials, "practice": practice}
