import pytest
from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.runtime.schedule import BURST, FIRST_STEPS, LARGEST_STRIDE, Schedule
from event_recorder.testing import state_change
from tests.checks.lab import Batch, Lab, batches
from tests.support import TRAINING, recorded, rows

STEPS = 600


def train(change=lambda data: None):
    lab, data = Lab(), batches(STEPS)
    change(data)
    lab.add_event_handler(Events.ITERATION_COMPLETED, lambda: setattr(lab.state, "seen", 16 * lab.state.iteration))
    lab.fit(1, data)


@pytest.fixture(scope="module")
def by_stride():
    return {every: recorded(train, every=every) for every in (1, "auto:16", "auto:256")}


def detailed_under(cost):
    schedule = Schedule()
    schedule.begin_run()
    found = []
    for step in range(1, 3000):
        schedule.begin_step(None, thins=True, is_requested=False)
        if schedule.is_detailed:
            schedule.note_cost(cost, 1.0)
            found.append(step)
    return schedule.stride, found


def test_detail_is_kept_while_it_is_cheap_and_else_comes_in_bursts():
    assert detailed_under(0.01) == (1, list(range(1, 3000)))
    stride, steps = detailed_under(0.2)
    assert steps[:FIRST_STEPS] == list(range(1, FIRST_STEPS + 1))
    assert 0.2 * BURST / stride <= 0.02 < 0.2 * BURST / (stride / 2)
    assert detailed_under(50)[0] == LARGEST_STRIDE
    assert set(detailed_under(50)[1]) < set(steps)


def test_what_the_product_is_comes_at_every_step(by_stride):
    full, thinned = by_stride[1], by_stride["auto:256"]
    for table in ("events", "handlers", "steps", "dataloader_calls", "objectives", "optimizer_steps", "grad_stats"):
        assert rows(thinned.table(table), "iteration") == rows(full.table(table), "iteration"), table
    detailed = set(thinned.steps.query("detailed").iteration)
    assert FIRST_STEPS < len(detailed) < 130
    assert set(thinned.tensors.iteration) == set(thinned.state_changes.query("key == 'seen'").iteration) == detailed
    assert set(thinned.steps.stride) == {256}
    assert er.analysis.iterations(thinned).loss.tolist() == er.analysis.iterations(full).loss.tolist()


def test_diff_compares_on_the_grid_that_both_runs_share(by_stride):
    assert all(by_stride[a].diff(by_stride["auto:256"]).identical for a in by_stride)

    def changed_at(step):
        def change(data):
            data[step - 1] = Batch(data[step - 1].x + 0.01, data[step - 1].y)

        difference = by_stride["auto:16"].diff(recorded(train, change, every="auto:256"))
        return difference.iteration, difference.what

    assert changed_at(258) == (258, "batch")
    assert changed_at(300) == (300, "gradient")


def test_an_assertion_that_needs_a_thinned_row_fails_with_the_reason(by_stride):
    with pytest.raises(AssertionError, match="not recorded in plain steps"):
        by_stride["auto:256"].assert_never(state_change("seen", iteration=300))
    by_stride["auto:256"].assert_count(Events.ITERATION_COMPLETED, STEPS)


def test_plain_steps_fold_with_detailed_ones(by_stride):
    assert by_stride["auto:16"].trace().count("ITERATION_STARTED") == by_stride[1].trace().count("ITERATION_STARTED")


def test_the_variable_thins_by_default_and_record_does_not(script, tmp_path):
    source = TRAINING + "trainer.run(loader * 40)"
    script(source)
    assert not er.load(tmp_path / "ignite_debug").steps.detailed.all()
    script(source, EVERY=1)
    assert er.load(tmp_path / "ignite_debug").steps.detailed.all()
    assert recorded(train).steps.detailed.all()


def test_plain_steps_that_record_an_output_fold_too():
    recording = recorded(Engine(lambda engine, batch: batch / 2).run, range(300), every="auto:256")
    assert "iterations 2-300 (x 299) like the one before\n" in recording.trace()
