"""`check` in a team's CI: its formats, the comment that silences a finding, and the baseline in the settings."""

import runpy

import pytest

import event_recorder as er
from tests.checks.lab import Lab, batches
from tests.support import recorded

SOURCE = """from ignite.engine import Engine, Events
def first(): pass
def second(): pass
trainer = Engine(lambda engine, batch: None)
for _ in range(2):
    trainer.add_event_handler(Events.STARTED, first)
    trainer.add_event_handler(Events.STARTED, second)
trainer.run([0])
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A script in a project, checked from a folder beside it."""
    for folder in ("50%, src", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    path = tmp_path / "50%, src" / "train.py"
    path.write_text(SOURCE)
    return path


@pytest.fixture
def run(source, tmp_path):
    with er.record(tmp_path / "runs") as recording:
        runpy.run_path(str(source))
    return recording.path


def test_concise_is_one_line_for_each_finding(run, cli):
    status, out, _ = cli("check", run, "--output-format", "Concise")
    first, second = out.splitlines()
    assert status == 1
    assert first.startswith("50%, src/train.py:6: error duplicate-handler first runs up to 2 times")
    assert second.startswith("50%, src/train.py:7: error duplicate-handler second")


def test_github_annotations_are_escaped_and_relative_to_the_checkout(run, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.parent))
    first, _ = cli("check", run, "--output-format", "github")[1].splitlines()
    place = f"file={tmp_path.name}/50%25%2C src/train.py,line=6"
    assert first.startswith(f"::error title=duplicate-handler%3A first,{place}::first runs up to 2 times")
    assert "%0AFix: Attach it once" in first


@pytest.mark.parametrize(
    ("ending", "left"),
    [
        ("  # event-recorder: ignore[duplicate-handler]", ["second"]),
        ("  # noqa # Event-Recorder:ignore[slow-data, duplicate_handler] on purpose", ["second"]),
        ("  # event-recorder: ignore[slow-data]", ["first", "second"]),
        ('; "# event-recorder: ignore[duplicate-handler]"', ["first", "second"]),
    ],
)
def test_a_comment_silences_the_finding_on_its_line_alone(source, run, ending, left):
    source.write_text(SOURCE.replace("STARTED, first)", f"STARTED, first){ending}"))
    assert [finding.subject for finding in er.load(run).check()] == left


def test_the_baseline_is_set_relative_to_the_settings(source, tmp_path, cli):
    with er.record(tmp_path / "good"):
        Lab().fit(1)
    run = recorded(Lab().fit, 1, batches(scale=3))
    (tmp_path / "pyproject.toml").write_text('[tool.event-recorder]\nbaseline = "good"')
    assert "warning: regression" in cli("check", run.path)[1]
    assert "regression" in {finding.kind for finding in run.check()}
    run.assert_healthy()
