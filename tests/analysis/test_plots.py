"""Plots."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from ignite.engine import Engine, Events
from matplotlib.figure import Figure

import event_recorder as er
from event_recorder import analysis
from event_recorder.analysis.plots.lines import thin
from tests.checks.lab import Lab, batches
from tests.support import idle, recorded, validated_training
from tests.workloads import adapter, gan, search_then_train

PLOTS = [getattr(analysis, name) for name in analysis.__all__ if name.startswith("plot_")]


def test_thinning_keeps_spikes():
    y = np.random.default_rng(0).random(1_000_000)
    y[[123_456, 999_999]] = 50, -50
    x, thinned = thin(np.arange(len(y)), y)
    assert len(x) <= 2000
    assert (x[thinned.argmax()], x[thinned.argmin()]) == (123_456, 999_999)


@pytest.mark.parametrize("plot", PLOTS)
def test_a_plot_draws_on_the_axes_it_is_given_or_says_what_is_missing(plot):
    full, empty = Figure().subplots(2)
    assert plot(recorded(validated_training, level="all"), ax=full) is full
    assert full.has_data()
    assert plot(recorded(lambda: None), ax=empty).texts[0].get_text()


def test_the_heat_map_marks_non_finite_gradients():
    data = batches()
    data[8].x[0] = float("nan")
    (marks,) = analysis.plot_gradient_flow(recorded(Lab().fit, 1, data), ax=Figure().subplots()).lines
    assert set(marks.get_xdata()) == {9, 10, 11, 12}


def drawn(plot, recordings, **options):
    return plot(recordings, ax=Figure().subplots(), **options)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_two_models_are_told_apart_and_all_losses_are_plotted():
    recording = recorded(gan)
    assert legend(drawn(analysis.plot_loss, recording)) == ["trainer: errD", "trainer: errG"]
    assert legend(drawn(analysis.plot_learning_rate, recording)) == ["Adam (D)", "Adam (G)"]
    names = ["D.0.weight", "D.0.bias", "G.0.weight", "G.0.bias"]
    assert row_labels(drawn(analysis.plot_gradient_flow, recording)) == names


def test_the_heat_map_leaves_out_frozen_parameters_and_has_no_gaps_under_accumulation():
    ax = drawn(analysis.plot_gradient_flow, recorded(adapter))
    assert ax.get_title("left") == "Gradients (without 3 frozen parameters)"
    assert [label.rpartition("query.")[2] for label in row_labels(ax)] == ["lora_A.weight", "lora_B.weight"]
    assert all(label.startswith("...") for label in row_labels(ax))
    assert not np.ma.is_masked(ax.images[0].get_array())


def test_a_search_and_each_run_are_curves_of_their_own():
    recording = recorded(search_then_train)
    ax = drawn(analysis.plot_loss, recording)
    assert [label.partition(", ")[2] for label in legend(ax)] == ["learning-rate search", "run 2", "run 3"]
    assert all((np.diff(line.get_xdata()) == 1).all() for line in ax.lines)
    assert drawn(analysis.plot_gradient_flow, recording).images[0].get_array().shape[1] == len(recording.steps)


def test_runs_driven_by_a_loop_are_one_curve_with_the_metrics_between_them():
    def loop():
        lab = Lab()
        for _ in range(7):
            lab.fit(1)
            lab.validate()

    recording = recorded(loop)
    assert list(drawn(analysis.plot_loss, recording).lines[0].get_xdata()) == list(range(1, 85))
    assert list(drawn(analysis.plot_metrics, recording).lines[0].get_xdata()) == list(range(12, 85, 12))


def test_each_metric_has_its_own_axes():
    engine = Engine(idle)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: engine.state.metrics.update(accuracy=0.5, perplexity=900))
    recording = recorded(engine.run, [0], 2)
    figure = analysis.plot_metrics(recording).figure
    plt.close(figure)
    assert [(ax.get_title("left"), ax.lines[0].get_ydata()[0]) for ax in figure.axes] == [
        ("accuracy", 0.5),
        ("perplexity", 900),
    ]
    assert len(drawn(analysis.plot_metrics, recording, names="accuracy").lines) == 1
    with pytest.raises(er.SettingError, match="Did you mean accuracy"):
        analysis.plot_metrics(recording, names=["acuracy"])


def test_several_recordings_are_overlaid():
    slow, fast = (recorded(validated_training, 2, lr) for lr in (0.01, 0.5))
    ax = drawn(analysis.plot_learning_rate, {"slow": slow, "fast": fast})
    assert [(line.get_label(), line.get_ydata()[0]) for line in ax.lines] == [("slow", 0.01), ("fast", 0.5)]
    names = [slow.path.name, fast.path.name]
    assert legend(drawn(analysis.plot_loss, [slow, fast])) == names
    assert legend(drawn(analysis.plot_metrics, iter([slow, fast]))) == names
    assert row_labels(drawn(analysis.plot_time_breakdown, [slow, fast])) == names
    many = drawn(analysis.plot_loss, dict.fromkeys(range(14), slow))
    assert (len(many.lines), legend(many)[-2:]) == (14, ["9", "others"])


def test_a_plot_refuses_what_it_cannot_draw():
    with pytest.raises(er.SettingError, match="no recordings"):
        analysis.plot_loss([])
    with pytest.raises(TypeError, match=r"needs a Recording.*not str"):
        analysis.plot_loss("ignite_debug")
    with pytest.raises(TypeError, match=r"needs a Recording.*not list"):
        analysis.plot_gradient_flow([])


def test_overlaid_runs_are_labelled_by_the_tags_that_differ():
    runs = [recorded(validated_training, 1, tags={"model": "mlp", "lr": lr}) for lr in (0.1, 0.2)]
    assert legend(drawn(analysis.plot_loss, runs)) == ["lr=0.1", "lr=0.2"]


def test_a_noisy_loss_is_drawn_with_a_running_mean_that_never_rises_before_a_spike():
    def smoothed(losses):
        raw, mean = drawn(analysis.plot_loss, recorded(Engine(lambda engine, batch: batch).run, losses)).lines
        assert list(raw.get_ydata()) == losses
        return mean.get_ydata()

    losses = [100 - step / 10 + 5.0 * (step % 2) for step in range(600)]
    calm, spiked = smoothed(losses), smoothed([*losses[:300], 1e4, *losses[301:]])
    assert calm[0] == 100
    assert np.abs(calm - (102.5 - np.arange(600) / 10))[1:].max() < 1.5
    assert list(spiked[:300]) == list(calm[:300])
    assert spiked.argmax() == 300


def test_names_and_engines_can_be_given_by_position():
    recording = recorded(validated_training)
    assert legend(analysis.plot_metrics(recording, ["accuracy"])) == ["evaluator: accuracy"]
    assert analysis.plot_layers(recording, "evaluator", "zeros").get_title("left") == "Layers of evaluator"
    plt.close("all")
    with pytest.raises(er.SettingError, match=r"by its name, not as a Engine.*trainer"):
        analysis.plot_layers(recording, Engine(idle))


def test_the_classes_of_a_metric_share_their_axes():
    engine = Engine(lambda engine, batch: engine.state.metrics.update(recall=np.array([0.5, 1.0]), accuracy=0.75))
    recording = recorded(engine.run, [0])
    assert legend(drawn(analysis.plot_metrics, recording, names="recall")) == ["engine: recall[0]", "engine: recall[1]"]
    assert legend(drawn(analysis.plot_metrics, recording, names="recall[1]")) == ["engine: recall[1]"]
