"""What the lines of a trace say."""

import re
from dataclasses import replace

import pytest
import torch
from ignite.engine import Engine

from event_recorder.schema import BY_FUNCTION, TABLES
from event_recorder.trace import lines
from event_recorder.trace.lines import TRACED
from event_recorder.trace.wording import change, number, parameter_labels
from tests.support import ProgressBar, idle, recorded
from tests.workloads import adapter, gan


@pytest.mark.parametrize(
    ("value", "text"),
    [(29999.0, "29999"), (0.123456, "0.1235"), (123456.7, "123457"), (3e-5, "3e-05"), (1e20, "1e+20"), (None, "?")],
)
def test_numbers_have_sensible_digits(value, text):
    assert number(value) == text


def test_a_small_change_gets_the_digits_that_show_it():
    assert change(0.500001, 0.500002) == ("0.500001", "0.500002")


def test_short_names_stay_distinct():
    names = [(None, f"{tower}.{'block.' * 12}weight") for tower in ("image", "text")]
    assert len(set(parameter_labels(names, with_model=False))) == 2


def test_an_adapters_step():
    text = recorded(adapter, 4).trace()
    assert "batch.ids: int64[4, 5] cpu  0 .. 29999\n" in text
    assert re.findall(r"ExponentialLR.*|sets lr.*", text) == ["ExponentialLR step  lr 0.1 -> 0.09"]
    assert re.search(r"gradients  3 frozen  norm \S+  \(\.\.\.\S+query.lora_[AB].weight ", text)
    assert not re.search("none for|clipped", text)


def test_two_models_are_told_apart():
    text = recorded(gan).trace(iterations=1)
    assert re.findall(r"Adam \((\w)\) step.*\n.*\((\w)\.0\.", text) == [("D", "D"), ("G", "G")]


def test_a_list_of_samples_is_one_line_unless_one_differs():
    samples = [{"image": torch.full((2,), float(number))} for number in range(8)]
    samples[3]["image"][0] = float("nan")
    text = recorded(Engine(idle).run, [samples]).trace()
    assert "batch.*.image: 7 x float32[2] cpu  0 .. 7\n" in text
    assert "batch.3.image: float32[2] cpu  NON-FINITE" in text


def test_a_progress_bar_has_the_name_that_users_know(recording):
    engine = Engine(idle)
    ProgressBar(disable=True).attach(engine)
    engine.run([0, 1])
    assert "_OutputHandler" in set(recording.handlers.handler)
    for text in (recording.trace(), recording.show(), recording.trace(handler="ProgressBar")):
        assert re.search(r"ProgressBar  .*test_lines.py", text)
        assert "_OutputHandler" not in text


@pytest.mark.parametrize(("max_norm", "count"), [(1e6, 0), (1e-6, 1)])
def test_clipped_is_said_only_when_it_was(max_norm, count):
    assert len(re.findall(r"SGD step  lr 0.1  clipped from \d", recorded(adapter, 4, max_norm).trace())) == count


def test_a_table_needs_only_a_format_string_in_the_schema(monkeypatch):
    template = "{peak_rss_bytes:,} bytes in epoch {epoch}, {gpu_bytes:.1f} on the GPU"
    monkeypatch.setitem(TABLES, "memory", replace(TABLES["memory"], trace=template))
    monkeypatch.setattr("event_recorder.reports.trace.TRACED", TRACED | {"memory"})
    assert re.search(r"\n  [\d,]+,\d{3} bytes in epoch 1, \? on the GPU\n", recorded(Engine(idle).run, [0]).trace())


def test_every_table_that_is_traced_by_a_function_has_one():
    assert set(lines._FUNCTIONS) == {name for name, table in TABLES.items() if table.trace == BY_FUNCTION}
