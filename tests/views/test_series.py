"""Which values belong to one series, and what it is called."""

import statistics

import torch
from ignite.engine import Engine, Events
from ignite.handlers import FastaiLRFinder

from event_recorder import analysis
from event_recorder.views.series import loss_series, metric_series
from event_recorder.views.tables import each_process
from tests.checks.lab import Lab, batches
from tests.support import recorded


def scorer():
    evaluator = Engine(lambda engine, batch: engine.state.metrics.update(score=float(batch)))
    return evaluator  # noqa: RET504 (the variable names it)


def series_of(recording, view=metric_series):
    (tables,) = each_process(recording)
    return {one.label: list(zip(one.curve.iteration, one.curve.values, strict=True)) for one in view(tables)}


def test_data_is_called_what_the_user_called_it():
    def train():
        evaluator, train_loader, val_loader = scorer(), [torch.tensor(9.0)], [torch.tensor(1.0)]
        lab = Lab().each_epoch(lambda: evaluator.run(train_loader), lambda: evaluator.run(val_loader))
        evaluator.run(val_loader)
        lab.fit(2)

    recording = recorded(train)
    assert series_of(recording) == {
        "evaluator on val_loader: score": [(0, 1), (12, 1), (24, 1)],
        "evaluator on train_loader: score": [(12, 9), (24, 9)],
    }
    assert analysis.compare([recording], check=False)["val_loader.score"].item() == 1


def test_namesakes_are_told_apart_by_their_keys_or_else_by_numbers():
    def train(evaluators):
        data = [torch.tensor(1.0)]

        def validate():
            for evaluator in evaluators.values() if isinstance(evaluators, dict) else evaluators:
                evaluator.run(data)

        Lab().each_epoch(validate).fit(2)

    by_key = recorded(train, {"student": scorer(), "teacher": scorer()})
    assert list(series_of(by_key)) == ["evaluator (student): score", "evaluator (teacher): score"]
    assert list(series_of(recorded(train, [scorer(), scorer()]))) == ["evaluator: score", "evaluator#2: score"]


def test_unknown_data_is_known_by_the_handler_that_evaluates_it():
    def train():
        evaluator, lab = scorer(), Lab()

        def evaluate(value):
            evaluator.run([value])

        lab.add_event_handler(Events.EPOCH_COMPLETED(every=2), lambda: evaluate(9))
        lab.add_event_handler(Events.EPOCH_COMPLETED | Events.COMPLETED, lambda: evaluate(1))
        lab.fit(2)

    assert list(series_of(recorded(train)).values()) == [[(12, 1), (24, 1), (24, 1)], [(24, 9)]]


def test_a_metric_that_changes_within_an_epoch_has_a_history_but_an_evaluators_partial_result_has_none():
    def train():
        evaluator, lab = scorer(), Lab()

        @lab.on(Events.ITERATION_COMPLETED(every=4))
        def play():
            lab.state.metrics["reward"] = -abs(lab.state.iteration - 8.0)

        lab.each_epoch(lambda: evaluator.run([5, 7])).fit(1)

    assert series_of(recorded(train)) == {"lab: reward": [(4, -4), (8, 0), (12, -4)], "evaluator: score": [(12, 7)]}


def test_the_trials_of_a_sweep_are_not_joined_and_the_last_gives_the_result():
    def sweep():
        for trial in range(7):
            evaluator = scorer()
            Lab().each_epoch(lambda: evaluator.run([trial])).fit(2, batches(2))  # noqa: B023

    recording = recorded(sweep)
    assert list(series_of(recording, loss_series)) == [f"lab: loss, run {number}" for number in range(1, 8)]
    assert series_of(recording)["evaluator: score, run 3"] == [(2, 2), (4, 2)]
    assert analysis.compare([recording], check=False)[["iterations", "score"]].values.tolist() == [[4, 6]]


def test_a_warm_up_that_is_a_run_of_its_own_is_no_rate_search():
    def train():
        lab = Lab()
        scheduler = torch.optim.lr_scheduler.LinearLR(lab.optimizer, 0.01, total_iters=12)
        lab.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
        lab.fit(1)
        lab.fit(1)

    assert list(series_of(recorded(train), loss_series)) == ["lab: loss, run 1", "lab: loss, run 2"]


def test_an_evaluation_during_an_interruption_lies_where_the_training_paused():
    def train():
        lab = Lab()
        lab.add_event_handler(Events.ITERATION_COMPLETED(once=5), lab.interrupt)
        lab.fit(1)
        scorer().run([3])
        lab.run()

    assert list(series_of(recorded(train)).values()) == [[(5, 3)]]


def test_a_training_inside_another_engine_has_its_loss():
    def folds():
        Engine(lambda engine, fold: Lab().fit(1, batches(2))).run(range(2))

    (points,) = series_of(recorded(folds), loss_series).values()
    assert [iteration for iteration, _ in points] == [1, 1, 2, 2]


def test_a_metric_that_a_handler_adds_after_an_evaluation_belongs_to_that_evaluation():
    def train():
        evaluator, lab = scorer(), Lab()
        val_loader, test_loader = [torch.tensor(0.0)], [torch.tensor(9.0)]

        def validate():
            val_loader[0] += 1
            metrics = evaluator.run(val_loader).metrics
            metrics["double"] = 2 * metrics["score"]

        def correct():
            evaluator.state.metrics["double"] += 0.5

        lab.each_epoch(validate, correct).fit(3)
        evaluator.run(test_loader)

    assert series_of(recorded(train)) == {
        "evaluator on val_loader: score": [(12, 1), (24, 2), (36, 3)],
        "evaluator on val_loader: double": [(12, 2.5), (24, 4.5), (36, 6.5)],
        "evaluator on test_loader: score": [(36, 9)],
    }


def test_a_metric_that_the_script_adds_between_runs_is_not_the_next_runs_and_a_constant_is():
    def train():
        evaluator = Engine(lambda engine, batch: engine.state.metrics.update(count=1))
        for score in range(3):
            evaluator.run([0]).metrics["late"] = float(score)

    assert series_of(recorded(train)) == {f"evaluator: count, run {run}": [(1, 1)] for run in (1, 2, 3)}


def test_an_evaluators_data_keeps_its_name_through_a_continued_training():
    def train():
        evaluator, lab = scorer(), Lab()
        val_loader, test_loader = [torch.tensor(0.0)], [torch.tensor(9.0)]
        lab.each_epoch(lambda: val_loader[0].add_(1), lambda: evaluator.run(val_loader))
        lab.fit(2)
        lab.fit(2)
        evaluator.run(test_loader)

    scores = analysis.compare([recorded(train)], check=False).filter(like="score")
    assert scores.iloc[0].to_dict() == {"val_loader.score": 4, "test_loader.score": 9}


def test_a_thinned_output_is_averaged_over_the_same_steps_as_the_loss_and_says_that_it_has_gaps():
    class Counting(Lab):
        def iterate(self, engine, batch):
            return super().iterate(engine, batch) | {"count": float(engine.state.iteration)}

    def train():
        lab = Counting()
        lab.on(Events.ITERATION_COMPLETED)(lambda engine: engine.state.metrics.update(error=-engine.state.iteration))
        lab.fit(1, batches(600))

    def shown(every):
        return {line.split()[0]: line for line in recorded(train, every=every).show().splitlines() if line}

    last = statistics.mean([577, 578, 579, 580, 600])
    assert f"the first 60 steps average 30.5, the last 60 average {last}; only " in shown("auto:64")["Output"]
    lines = shown("auto:256")
    assert lines["Output"].endswith("  only 112 steps have a value")
    assert "have a value" not in lines["Loss"]
    assert "best recorded -600 at iteration 600" in lines["Metric"]


def test_an_incident_says_in_which_training_it_was():
    def train():
        lab = Lab()
        lab.fit(1)
        lab.fit(1, batches(scale=float("nan")))

    assert "lab, run 2, iteration 1 " in recorded(train).show()


def test_a_metric_from_an_evaluators_last_handler_has_one_value_for_each_evaluation():
    def train():
        evaluator, data = scorer(), [torch.tensor(0.0)]
        evaluator.on(Events.COMPLETED)(lambda: evaluator.state.metrics.update(error=-evaluator.state.metrics["score"]))
        Lab().each_epoch(lambda: data[0].add_(1), lambda: evaluator.run(data)).fit(3)

    assert series_of(recorded(train))["evaluator: error"] == [(12, -1), (24, -2), (36, -3)]


def test_a_counter_that_is_set_before_each_run_is_that_runs():
    def train():
        evaluator, data = Engine(lambda engine, batch: None), [torch.ones(1)]
        Lab().each_epoch(lambda: evaluator.state.metrics.update(failures=0), lambda: evaluator.run(data)).fit(2)

    assert series_of(recorded(train)) == {"evaluator: failures": [(12, 0), (24, 0)]}


def test_a_nested_training_has_no_gaps():
    def train():
        collector = Engine(lambda engine, batch: None)
        collector.add_event_handler(Events.ITERATION_COMPLETED(every=50), lambda: Lab().fit(1))
        collector.run(range(250))

    (tables,) = each_process(recorded(train))
    (loss,) = loss_series(tables)
    assert (loss.has_gaps, len(loss.end)) == (False, 6)


def test_a_rate_search_that_starts_below_the_optimizers_rate_is_known():
    def train():
        lab = Lab()
        with FastaiLRFinder().attach(lab, {"net": lab.net, "optimizer": lab.optimizer}, **options) as search:
            search.run(batches())

    options = {"start_lr": 1e-5, "end_lr": 0.1, "output_transform": lambda output: output["loss"]}
    assert list(series_of(recorded(train), loss_series)) == ["lab: loss, learning-rate search"]
