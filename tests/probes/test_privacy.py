"""A default recording gives away no sample and no secret."""

import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Engine

import event_recorder as er
from event_recorder.schema import TABLES
from tests.support import idle, rows

SAMPLE = "The patient in bed 4 has a rare disease"


def stored_text(recording):
    return "\n".join(recording.table(name).to_csv() for name in TABLES)


def warn_in_any_way(text):
    warnings.warn(f"Could not align {text!r} with its {len(text)} tags", stacklevel=1)
    warnings.warn("Too long: %s" % text, stacklevel=2)  # noqa: UP031
    warnings.warn(UserWarning("Skipping {} for now".format(text)), stacklevel=1)  # noqa: UP032
    warnings.warn(text, stacklevel=1)
    warnings.warn("Nothing is quoted here", stacklevel=1)


@pytest.mark.parametrize("place", ["step", "fetch"])
def test_of_a_warning_near_the_data_only_the_fixed_wording_is_stored(recording, place):
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        if place == "step":
            Engine(lambda engine, batch: warn_in_any_way(batch)).run([SAMPLE])
        else:
            Engine(idle).run(map(warn_in_any_way, [SAMPLE]))
    expected = ["Could not align ... with its ... tags", "Too long: ...", "Skipping ... for now", "..."]
    assert rows(recording.warnings, "message") == [*expected, "Nothing is quoted here"]


def test_the_warnings_of_torch_and_numpy_keep_their_text(recording):
    def step(engine, batch):
        torch.nn.functional.mse_loss(torch.ones(2, 1), torch.ones(2))
        np.log(np.zeros(1))

    with pytest.warns(Warning):  # noqa: PT030
        Engine(step).run([0])
    torchs, numpys = rows(recording.warnings, "message")
    assert ("torch.Size([2, 1])" in torchs, numpys) == (True, "divide by zero encountered in log")


@pytest.mark.parametrize("sample", [{"attn_bias": torch.zeros(4)}, {"x": torch.ones(4), "weight": torch.ones(())}])
def test_a_sample_that_a_step_loads_is_no_checkpoint(recording, tmp_path, sample):
    torch.save(sample, tmp_path / "patient.pt")
    Engine(lambda engine, path: torch.load(path)).run([tmp_path / "patient.pt"])
    assert recording.row_count("checkpoints") == 0


def test_no_file_that_a_fetch_reads_or_caches_is_a_checkpoint(recording, tmp_path):
    def cached(name):
        torch.save({"edges.weight": torch.ones(3)}, tmp_path / name)
        return torch.load(tmp_path / name)

    Engine(idle).run(map(cached, ["patient.pt"]))
    assert recording.row_count("checkpoints") == 0


SECRET = "made4up4value"


@pytest.mark.parametrize("text", ["Authorization: Token {}", "password = {}", "api_key= {}", "Proxy-Authorization: {}"])
def test_a_secret_in_an_error_is_masked(recording, text):
    def step(engine, batch):
        raise ConnectionError(batch)

    with suppress(ConnectionError):
        Engine(step).run([f"The server refused this:\n{text.format(SECRET)}"])
    assert "The server refused this" in stored_text(recording)
    assert SECRET not in stored_text(recording)


def test_a_secret_in_a_path_is_masked(recording):
    Engine(lambda engine, batch: setattr(engine.state, "folder", Path(f"lr=0.1,api_key={SECRET}"))).run([0])
    assert rows(recording.state_changes, "after_text") == ["lr=0.1,api_key=***"]


@pytest.mark.parametrize("size", [4, 8, 30])
def test_a_small_batch_of_records_gives_away_no_more_than_a_large_one(recording, size):
    records = [{"ssn": 987650000 + index**2, "x": torch.ones(2)} for index in range(size)]
    Engine(lambda engine, batch: batch).run([records[1:2] + records[:1] + records[2:]])
    assert rows(recording.tensors, "path") == ["*.ssn", "*.x"] * 2
    assert "987650001" not in stored_text(recording)


def test_the_file_names_that_key_an_output_are_not_stored(recording):
    Engine(lambda engine, names: dict.fromkeys(names, 0.5)).run([["scans/Jane Doe.PNG", "scans/John Doe.png"]])
    assert rows(recording.tensors.query("source == 'output'"), "mean") == [0.5, 0.5]
    assert "Doe" not in stored_text(recording)


@pytest.mark.parametrize("value", [["--lr", "0.1", "--api-key", SECRET], [("lr", "0.1"), ("password", SECRET)]])
def test_a_secret_that_follows_its_name_in_a_list_is_masked(recording, value):
    Engine(lambda engine, batch: setattr(engine.state, "options", value)).run([0])
    er.get_recorder().track_event("options", value)
    assert "'0.1'" in stored_text(recording)
    assert SECRET not in stored_text(recording)


def test_what_merely_resembles_samples_or_secrets_is_stored_as_it_is(recording):
    def step(engine, batch):
        engine.state.targets = ["query", "key", "value"]
        return {"loss.txt": 1.0, "loss.img": 2.0, "parts": ({"n": 1}, {"n": 2}, {"n": 3})}

    Engine(step).run([[[torch.ones(1, 2), torch.ones(1)]] * 3])
    batch = ["0.0", "0.1", "1.0", "1.1", "2.0", "2.1"]
    assert rows(recording.tensors, "path") == [*batch, "loss.txt", "loss.img", "parts.0.n", "parts.1.n", "parts.2.n"]
    assert "['query', 'key', 'value']" in rows(recording.state_changes, "after_text")
