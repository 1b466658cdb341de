"""Which iterations the trace leaves out, and what it says of them."""

import re

import torch
from hypothesis import given
from hypothesis import strategies as st
from ignite.engine import Engine, Events

from event_recorder.trace.folding import Folding, Line, Text
from tests.support import idle, recorded
from tests.workloads import adapter


def test_padded_iterations_under_accumulation_fold_into_one_line():
    lines = recorded(adapter, 200).trace().splitlines()
    assert (
        "... iterations 5-200 (x 196) like iteration 1, except that iterations 8, 12, ..., 200 are like iteration 4; "
        "shapes vary: batch.ids [4, 5..40]"
    ) in lines
    assert len(lines) < 80


def test_two_kinds_of_iteration_in_turn_are_alternating():
    lines = recorded(Engine(idle).run, [torch.zeros(3), torch.zeros(3).long()] * 10).trace().splitlines()
    assert "... iterations 3-20 (x 18) alternating like iterations 1 and 2" in lines


def test_a_new_dtype_rank_or_nan_is_shown():
    data = [torch.zeros(3) for _ in range(30)]
    data[9], data[14], data[19] = torch.zeros(3).long(), torch.zeros(3, 1), torch.zeros(3) / 0
    text = recorded(Engine(idle).run, data).trace()
    assert re.findall(r"ITERATION_STARTED.* (\d+)", text) == ["1", "10", "15", "20"]


def test_fetch_events_are_shown_only_with_handlers_or_when_asked_for():
    engine = Engine(idle)
    engine.add_event_handler(Events.GET_BATCH_COMPLETED, lambda: None)
    recording = recorded(engine.run, [0])
    assert re.search(r"^GET_BATCH_COMPLETED.*\n  \S*<lambda>  \(test_folding.py:\d+\)", recording.trace(), re.MULTILINE)
    assert "GET_BATCH_STARTED" not in recording.trace()
    assert "GET_BATCH_STARTED" in recording.trace(all=True)
    assert "GET_BATCH_STARTED" in recording.trace(event="get_batch_started")


@given(st.lists(st.text("ab", min_size=1, max_size=3), max_size=30))
def test_each_iteration_is_shown_or_folded_and_each_kind_is_shown(iterations):
    written = []
    folding = Folding(written.append)
    for number, keys in enumerate(iterations, 1):
        for key in keys:
            folding.feed(Line((((1, 1), number),), 0, Text(f"{number} {key}", key)))
    folding.flush()

    shown, covered = {}, []
    for text in (line.content.text for line in written):
        if folded := re.match(r"\.\.\. iterations? (\d+)-?(\d*)", text):
            covered += range(int(folded[1]), int(folded[2] or folded[1]) + 1)
        else:
            number, key = text.split()
            covered += [] if int(number) in shown else [int(number)]
            shown[int(number)] = shown.get(int(number), "") + key
    assert covered == list(range(1, len(iterations) + 1))
    assert list(shown.values()) == list(dict.fromkeys(iterations))


def test_a_varying_number_of_backward_passes_is_counted():
    weight = torch.ones(1, requires_grad=True)

    def step(engine, passes):
        for _ in range(passes):
            weight.sum().backward()

    text = recorded(Engine(step).run, [5, 3, 9, 2]).trace()
    assert re.findall(r"backward.*|\.\.\. .*", text) == [
        "backward",
        "backward (x 4 more)",
        "... iterations 2-4 (x 3) like the one before",
    ]
