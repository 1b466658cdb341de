"""The first release's recordings get the columns that it did not store."""

import json
import shutil
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.schema import TABLES
from event_recorder.storage.releases import FIRST_RELEASE
from tests.support import idle, rows, validated_training

DATA = Path(__file__).parents[2] / "data"
DERIVED = {
    "state_changes": ["before_number", "after_number"],
    "registrations": ["filter_kind", "filter_period"],
    "backward_calls": ["function"],
    **{name: ["call_seq"] for name in FIRST_RELEASE if name in TABLES and TABLES[name].grouped},
}


def training_with_filters_and_state():
    validated_training()
    engine = Engine(idle)
    for given in ({"every": 2}, {"once": 3}, {"once": [1, 2]}, {"after": 1, "before": 9}, {"before": 2}):
        engine.add_event_handler(Events.ITERATION_STARTED(**given), lambda: None)
    engine.add_event_handler(Events.ITERATION_STARTED(event_filter=lambda engine, count: True), lambda: None)
    values = [1, -2.5e-7, float("inf"), torch.tensor(0.25), "7", None, [1], torch.ones(2)]
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: setattr(engine.state, "score", engine.state.batch))
    engine.run(values)


def test_derived_columns_are_what_would_have_been_stored(tmp_path):
    with er.record(tmp_path / "runs", level="all") as new:
        training_with_filters_and_state()
    run = shutil.copytree(new.path, tmp_path / "old")
    (manifest,) = run.glob("manifest-*.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"tables": {}}))
    for table, columns in DERIVED.items():
        for part in (run / table).iterdir():
            pq.write_table(pq.read_table(part).drop_columns(columns), part)

    old = er.load(run)
    for table, columns in DERIVED.items():
        assert rows(old.table(table, columns), *columns) == rows(new.table(table), *columns), table
    assert rows(old.state_changes.query("key == 'score'"), "after_number")[:5] == [1, -2.5e-7, float("inf"), 0.25, None]
    assert set(rows(old.registrations, "filter_kind")) == {None, "every", "once", "after", "before", "custom"}


@pytest.mark.parametrize("name", ["format1-finished", "format1-killed"])
def test_a_filter_sees_derived_columns_and_does_not_change_them(name):
    recording = er.load(DATA / name)
    whole = recording.grad_stats
    assert rows(whole, "call_seq") == whole.groupby("timestamp").seq.transform("min").tolist()
    later = recording.table("grad_stats", ["seq"], pc.field("seq") > pc.field("call_seq"))
    assert 0 < len(later) == len(whole) - whole.call_seq.nunique()
    last = recording.table("grad_stats", ["call_seq"], [("seq", "==", whole.seq.iloc[-1])])
    assert rows(last, "call_seq") == [whole.call_seq.iloc[-1]]
