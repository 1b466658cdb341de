"""Recording an unchanged script, by the variable alone."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import pytest

import event_recorder as er
from event_recorder.schema import TABLES
from tests.support import TRAINING, rows

ROOT = Path(__file__).parents[2]
RUN = TRAINING + "trainer.run(loader, 2)\nprint([p.tolist() for p in model.parameters()], torch.rand(1))\n"


def test_an_unchanged_script_leaves_plain_parquet_and_one_line(script, tmp_path):
    source = (
        RUN
        + "print('pandas' in sys.modules, hasattr(Engine, 'debug') == bool(os.getenv('IGNITE_DEV_DEBUG')))\nsys.exit(3)"
    )
    plain = script(source, on=None, status=3)
    assert not (tmp_path / "ignite_debug").exists()
    done = script(source, "--token", "hunter2", on=" True ", status=3, LEVEL="all", env={"MY_SECRET": "hunter2"})
    assert done.stdout == plain.stdout
    assert done.stdout.endswith("False True\n")
    (run,) = (path for path in (tmp_path / "ignite_debug").iterdir() if path.is_dir())
    assert (
        done.stderr
        == f"event-recorder: recorded in ignite_debug/{run.name}; next: event-recorder show ignite_debug/{run.name}\n"
    )
    for name, table in TABLES.items():
        assert list(pd.read_parquet(run / name)) == [column.name for column in table.columns]
    assert len(pd.read_parquet(run / "grad_stats")) == 80
    assert str(pd.read_parquet(run / "events").timestamp.dtype) == "datetime64[ns, UTC]"
    assert (tmp_path / "ignite_debug" / ".gitignore").read_text() == "*\n"
    (manifest,) = run.glob("manifest-*.json")
    assert json.loads(manifest.read_text())["command"] == ["train.py", "--token", "***"]
    assert "hunter2" not in manifest.read_text()


@pytest.mark.parametrize("on", [None, "off", "1"])
def test_importing_loads_nothing_heavy_and_writes_nothing(script, tmp_path, on):
    source = "import sys, event_recorder.testing\nprint({'torch', 'pandas', 'pyarrow', 'numpy'} & set(sys.modules))"
    assert script(source, on=on, cold=True).stdout == "set()\n"
    assert not (tmp_path / "ignite_debug").exists()


@pytest.mark.parametrize("call", ["get_recorder()", "install()", "set_stacktrace(True)"])
def test_the_package_may_be_used_before_ignite_is_imported(script, tmp_path, call):
    script(f"import event_recorder as er\ner.{call}\n{TRAINING}trainer.run(loader)", cold=True)
    assert not er.load(tmp_path / "ignite_debug").steps.empty


def test_a_script_that_runs_no_engine_writes_nothing(script, tmp_path):
    done = script(
        TRAINING + "trainer.add_event_handler(Events.STARTED, lambda: None)\nprint('pyarrow' in sys.modules)",
        LEVEL="loud",
    )
    assert done.stdout == "False\n"
    assert done.stderr.count("\n") == 1
    assert "IGNITE_DEV_DEBUG_LEVEL: 'loud' is not" in done.stderr
    assert not (tmp_path / "ignite_debug").exists()


def test_a_folder_that_cannot_be_written_gives_one_warning(script, tmp_path):
    (tmp_path / "file").touch()
    done = script(RUN + "trainer.run(loader)", DIR="file/runs", STRICT="0")
    assert done.stderr.count("\n") == 1
    assert "warning: cannot record into" in done.stderr


def test_record_nests_inside_the_variable(script, tmp_path):
    source = TRAINING + (
        "import event_recorder as er\nwith er.record() as r:\n    "
        "trainer.run(loader)\ntrainer.run(loader)\nprint(len(r.steps))"
    )
    assert script(source, DIR=" ~/runs ", RUN="first try", env={"HOME": str(tmp_path)}).stdout == "10\n"
    assert len(er.load(tmp_path / "runs" / "first try").steps) == 20


def test_the_example_is_recorded_and_healthy(script, tmp_path, program):
    source = (ROOT / "analysis/examples/train.py").read_text()
    assert "event_recorder" not in source
    script(source)
    recording = er.load(tmp_path / "ignite_debug")
    assert recording.metrics.query("name == 'accuracy'").value.iloc[-1] > 0.9
    assert rows(recording.registrations, "engine") == [None] * 10
    assert recording.check() == []
    program("dot")
    assert b"EarlyStopping" in er.graph(recording).render("svg")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_records_a_module_outside_the_checkout(tmp_path, source):
    def call(*command, **options):
        subprocess.run([str(part) for part in command], check=True, capture_output=True, **options)

    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # A path line brings torch, but not the .pth files beside it, which would switch the checkout's copy on.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_paths()["purelib"])
    target = f"git+file://{ROOT}"
    if source == "wheel":
        call(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path / "dist", cwd=ROOT)
        call(
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "--no-deps",
            "--no-build-isolation",
            *tmp_path.glob("dist/*"),
            cwd=tmp_path,
        )
        (target,) = tmp_path.glob("*.whl")
    call(
        python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", target, cwd=tmp_path
    )
    (tmp_path / "train.py").write_text(
        RUN + f"assert sys.modules['event_recorder'].__file__.startswith({str(tmp_path)!r})"
    )
    call(python, "-m", "train", cwd=tmp_path, env=os.environ | {"IGNITE_DEV_DEBUG": "1"})
    assert len(er.load(tmp_path / "ignite_debug").steps) == 20
    assert next(tmp_path.glob("venv/lib/*/site-packages/event_recorder/reports/report.html"))
    assert any(tmp_path.glob("venv/lib/*/site-packages/event_recorder/stats/_kernel*.so")) == bool(shutil.which("cc"))


def test_a_job_that_records_nothing_leaves_no_run(job, tmp_path):
    source = """
        import event_recorder as er, torch.distributed as dist
        dist.init_process_group("gloo")
        with er.record("runs") as recording:
            dist.barrier()
        assert recording.steps.empty
    """
    job(source, on=None)
    assert list(tmp_path.glob("runs/*/manifest-*")) == []
