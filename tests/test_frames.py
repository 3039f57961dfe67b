"""Data frames as plants export them: libraries, dtypes, times, end flags, missing values and policy labels."""

import inspect

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from gymnasium.spaces import Box, Dict
from helpers import fit
from hypothesis import given
from hypothesis import strategies as st
from plants import (
    BINARY_POLICIES,
    TANK_POLICIES,
    Bandit,
    TrippingBandit,
    assert_same_records,
    read_frame,
    record_frame,
    record_tank,
    set_cells,
)

import torch_ami as ami

pytestmark = pytest.mark.usefixtures("short_training_on_logs")

FRAME = record_tank()
TRIPPING = TrippingBandit(2)
TRIPS = record_frame(TRIPPING, BINARY_POLICIES, 40, 20)
LIBRARIES = {
    "pandas": lambda frame: frame,
    "pandas-nullable": lambda frame: frame.convert_dtypes(),
    "pandas-arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "polars-lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.table,
}
each_library = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)


@each_library
def test_every_library_gives_the_same_logs(convert):
    frame = set_cells(FRAME, 7, "x0", np.nan)
    times = pd.Timestamp("2026-10-25 01:00", tz="Europe/Berlin") + pd.to_timedelta(5 * frame["time"], "min")
    exported = frame.assign(time=times, episode=[f"run {number}" for number in frame["episode"]])
    assert_same_records(read_frame(convert(exported), skip_missing=True), read_frame(frame, skip_missing=True))
    with pytest.raises(ValueError, match="episode run 0, row 7, column 'x0', is missing"):
        read_frame(convert(exported))


def test_arrow_nan_is_missing_like_null():
    frame = set_cells(FRAME, 7, "x0", np.nan)
    column = pa.array(frame["x0"].to_numpy(), from_pandas=False)
    table = pa.table(frame).set_column(2, "x0", column)
    for same in (table, pl.from_arrow(table), table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_same_records(read_frame(same, skip_missing=True), read_frame(frame, skip_missing=True))


@each_library
def test_cells_may_hold_arrays(convert):
    packed = TRIPS.assign(state=list(TRIPS[["x0", "x1"]].to_numpy()))
    logs = read_frame(convert(packed), TRIPPING, observations="state")
    assert_same_records(logs, read_frame(TRIPS, TRIPPING))
    assert logs.feature_names == ("state[0]", "state[1]")
    nested = read_frame(
        convert(packed), TRIPPING, observations={"x": "state"}, observation_space=Dict(x=TRIPPING.observation_space)
    )
    assert_same_records(nested, logs)


def test_arrays_of_different_lengths_are_refused():
    cells = [np.zeros(3 if row == 4 else 2) for row in range(len(TRIPS))]
    with pytest.raises(ValueError, match="row 4, column 'state', has 3 numbers, expected 2"):
        read_frame(TRIPS.assign(state=cells), TRIPPING, observations="state")


def test_unused_columns_may_have_the_same_name():
    frame = pd.concat([FRAME, FRAME[["x0", "x0"]].set_axis(["note", "note"], axis=1)], axis=1)
    assert_same_records(read_frame(frame), read_frame(FRAME))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_times_neither_overflow_nor_round(dtype):
    frame, limits = record_tank(2, 200), np.iinfo(dtype)
    for first, interval in ((limits.min, (limits.max - limits.min) // 200), (limits.max - 199, 1)):
        times = np.array([first + interval * time for time in frame["time"].tolist()], dtype)
        converted = frame.assign(time=times, episode=frame["episode"].astype(dtype), terminated=np.zeros(400, dtype))
        assert_same_records(read_frame(converted), read_frame(frame))


@pytest.mark.parametrize(("row", "timestamp"), [(0, "1970-01-01"), (50, "1900-01-01"), (159, "2099-01-01")])
@pytest.mark.parametrize("episode", ["episode", None])
def test_isolated_timestamp_is_refused(row, timestamp, episode):
    frame = FRAME.assign(time=pd.date_range("2026-01-01", periods=len(FRAME), freq="s"))
    with pytest.raises(ValueError, match=f"row {row}, column 'time', has a time that is .* steps from the nearest"):
        read_frame(set_cells(frame, row, "time", pd.Timestamp(timestamp)), episode=episode)


def test_long_shutdown_does_not_lengthen_the_horizon():
    logs = read_frame(FRAME.assign(time=FRAME.index + 10**9 * (FRAME.index >= 100)), episode=None)
    assert (logs.records.firsts.tolist(), logs.records.lengths.tolist()) == ([0, 0], [100, 60])
    assert fit(logs, TANK_POLICIES).policy.horizon == 100


def test_repeated_hour_gets_advice_that_works():
    times = pd.date_range("2026-10-25 00:00", periods=len(FRAME), freq="5min", tz="Europe/Berlin")
    frame = FRAME.assign(time=times.tz_localize(None))
    with pytest.raises(ValueError, match=r"set the time zone.*tz_localize") as error:
        read_frame(frame, episode=None)
    assert "drop" not in str(error.value).lower()
    frame["time"] = frame["time"].dt.tz_localize("Europe/Berlin", ambiguous="infer")
    assert read_frame(frame, episode=None).records.lengths.tolist() == [160]


def test_stray_whitespace_does_not_split_an_episode():
    ids = [("run {}", " run {} ", "run\xa0 {}")[row % 3].format(number) for row, number in enumerate(FRAME["episode"])]
    assert_same_records(read_frame(FRAME.assign(episode=ids)), read_frame(FRAME))


def test_set_of_columns_is_refused():
    with pytest.raises(TypeError, match="observations is a set"):
        read_frame(TRIPS, TRIPPING, observations={"x0", "x1"})


def test_signature_can_be_inspected():
    assert "policy" in inspect.signature(ami.Logs.from_frame).parameters


@pytest.mark.parametrize("flag_count", [2, 5, 15])
@pytest.mark.parametrize("episode", ["episode", None])
def test_latched_flags_get_advice_that_works(flag_count, episode):
    frame = record_tank(12, 20)
    frame = frame.assign(terminated=frame["time"] >= 20 - flag_count, time=frame.index)
    with pytest.raises(ValueError, match="is still set after the previous row terminated") as error:
        read_frame(frame, episode=episode)
    corrected = eval(str(error.value).split("termination: ")[1].split(". If these")[0])
    records = read_frame(corrected, episode=episode).records
    assert records.lengths.tolist() == [21 - flag_count] * 12 and records.terminated.all()


def test_one_latched_episode_is_refused():
    frame = set_cells(FRAME.assign(terminated=FRAME["time"] == 39), 78, "terminated", True)
    with pytest.raises(ValueError, match="episode 1, row 79, column 'terminated', is still set"):
        read_frame(frame)


@given(st.integers(0, 10**6), st.sampled_from([0.1, 0.5, 0.9, 1.0]))
def test_one_step_episodes_are_not_latched_flags(seed, probability):
    flags = np.random.default_rng(seed).random(len(FRAME)) < probability
    logs = read_frame(FRAME.assign(terminated=flags, time=FRAME.index), episode=None)
    assert logs.records.terminated.sum() == flags.sum()


@pytest.mark.parametrize("episode", ["episode", None])
@pytest.mark.parametrize("skip_missing", [False, True])
def test_missing_end_flag_is_refused(episode, skip_missing):
    frame = TRIPS.assign(terminated=TRIPS["terminated"].astype(float), time=TRIPS.index)
    options = {"episode": episode, "skip_missing": skip_missing}
    with pytest.raises(ValueError, match="column 'terminated', is missing, and the episode may have terminated"):
        read_frame(frame.replace({"terminated": {1: np.nan}}), TRIPPING, **options)
    only_terminations = frame.replace({"terminated": {0: np.nan}})
    assert_same_records(read_frame(only_terminations, TRIPPING, **options), read_frame(frame, TRIPPING, **options))


@pytest.mark.parametrize("reading", [np.nan, -9999])
def test_sensor_that_fails_at_each_trip_does_not_hide_the_trips(reading):
    frame = TRIPS.query("episode < 10")
    logs = read_frame(set_cells(frame, frame["terminated"], "x1", reading), TRIPPING, skip_missing=True)
    assert logs.records.rewards.tolist() == frame["reward"].tolist()
    assert fit(logs, BINARY_POLICIES).rule == "zero"


@given(st.sets(st.integers(0, len(TRIPS) - 1), max_size=10), st.sampled_from(["x0", "action"]))
def test_skip_missing_keeps_every_reward_and_termination(rows, column):
    rows = [row for row in rows if column == "x0" or TRIPS["time"][row] > 0]
    actual = read_frame(set_cells(TRIPS.astype({column: float}), rows, column, np.nan), TRIPPING, skip_missing=True)
    expected = read_frame(TRIPS, TRIPPING)
    for field in ("actions", "rewards", "lengths", "terminated"):
        assert torch.equal(getattr(actual.records, field), getattr(expected.records, field))


def test_value_that_cannot_be_imputed_in_a_terminal_row_is_refused():
    trips = TRIPS.index[TRIPS["terminated"]]
    whole_episode = TRIPS["episode"] == TRIPS["episode"][trips[0]]
    for column, rows in (("reward", trips[0]), ("action", whole_episode)):
        with pytest.raises(ValueError, match=f"row {trips[0]}, column '{column}', is missing and cannot be imputed"):
            read_frame(set_cells(TRIPS.astype({column: float}), rows, column, np.nan), TRIPPING, skip_missing=True)


def test_long_outage_is_a_gap_unless_it_holds_an_extreme_reward():
    frame = set_cells(FRAME, slice(90, 109), "x0", np.nan)
    assert read_frame(frame, skip_missing=True).records.lengths.tolist() == [40, 40, 10, 10, 40]
    assert read_frame(set_cells(frame, 100, "reward", -100), skip_missing=True).records.lengths.tolist() == [40] * 4


def test_policies_are_recognized_despite_imputed_rows():
    frame = set_cells(FRAME, FRAME.sample(16, random_state=0).index, "x0", np.nan)
    scores = fit(read_frame(frame, skip_missing=True), TANK_POLICIES).scores()
    assert [score.episodes for score in scores.values()] == [2, 2]


def list_policy_labels(logs):
    return [None if index < 0 else logs.policy_names[index] for index in logs.policy_indexes.tolist()]


@each_library
def test_policy_labels_are_aligned_with_the_steps(convert):
    frame = FRAME.assign(who=["pid ", " manual", None, "", "pid"] * 32)
    frame = set_cells(frame, 1, "reward", np.nan).sample(frac=1, random_state=0).reset_index(drop=True)
    logs, expected = (
        read_frame(convert(frame), policy="who", skip_missing=True),
        ["pid", "manual", None, None, "pid"] * 32,
    )
    assert logs.policy_names == ("manual", "pid") and logs.policy_indexes.dtype == torch.int64
    assert list_policy_labels(logs) == expected[:1] + expected[2:]


def test_policy_labels_survive_joining_and_saving(tmp_path):
    unlabelled = read_frame(FRAME)
    first = read_frame(FRAME.assign(who=[2, np.nan] * 80), policy="who")
    second = read_frame(FRAME.assign(who=["2", "1"] * 80), policy="who")
    (first + unlabelled + second).save(tmp_path / "logs.pt")
    logs = ami.Logs.load(tmp_path / "logs.pt")
    assert logs.policy_names == ("1", "2")
    assert list_policy_labels(logs) == ["2", None] * 80 + [None] * 160 + ["2", "1"] * 80
    assert (unlabelled + unlabelled).policy_names is (unlabelled + unlabelled).policy_indexes is None
    assert len({unlabelled.digest(), first.digest(), second.digest()}) == 3


def test_large_integers_in_a_frame_are_exact():
    frame = record_frame(Bandit(), BINARY_POLICIES, 2, 5).assign(x0=20_000_001)
    logs = read_frame(frame, Bandit(), observation_space=Box(0, 10**9, (1,), np.int64))
    assert logs.records.rows.unique().tolist() == [20_000_001]
