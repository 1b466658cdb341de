import re
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

import event_recorder as er

FAILING = """
from ignite.engine import Engine, Events
evaluator = Engine(lambda engine, batch: 1 / batch)
trainer = Engine(lambda engine, batch: None)
@trainer.on(Events.EPOCH_COMPLETED)
def validate():
    evaluator.run([1, 0])
"""
RUN = "trainer.run(range(3))\n"
FULL = "_run_once_on_dataset"


def assert_short(text):
    assert "trainer, EPOCH_COMPLETED, epoch 1, iteration 3: " in text
    assert "evaluator, after ITERATION_STARTED, epoch 1, iteration 2: " in text
    assert "IGNITE_DEV_DEBUG_STACKTRACE=1" in text
    assert "ZeroDivisionError" in text
    assert not re.search(r"ignite.engine.engine\.py|probes", text)


def test_a_script_shows_the_users_frames_and_the_table_keeps_all(script, tmp_path):
    check = (
        "import atexit, sys, traceback\natexit.register(lambda: print(*traceback.format_exception(sys.last_value)))\n"
    )
    done = script(FAILING + check + RUN, status=1)
    assert_short(done.stderr)
    assert re.findall(r'train.py", line \d+, in (\S+)', done.stderr) == ["<module>", "validate", "<lambda>"]
    assert FULL in done.stdout
    assert FULL in er.load(tmp_path / "ignite_debug").errors.traceback[0]


@pytest.mark.parametrize(
    ("setup", "variables"), [("", {"STACKTRACE": "1"}), ("import event_recorder as er; er.set_stacktrace(True)\n", {})]
)
def test_everything_is_shown_on_request(script, setup, variables):
    assert FULL in script(FAILING + setup + RUN, status=1, **variables).stderr


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups")
def test_causes_groups_threads_and_ignites_own_errors_without_recording(script, tmp_path):
    source = """
import event_recorder, threading
event_recorder.set_stacktrace(False)
def caught(call):
    try:
        call()
    except Exception as error:
        return error
thread = threading.Thread(target=lambda: trainer.run(range(3)))
thread.start()
thread.join()
members = [caught(lambda: Engine(lambda e, b: b.nothing).run([0])), caught(lambda: Engine(lambda e, b: 0).run(3))]
raise RuntimeError("outer") from ExceptionGroup("both", members)
"""
    in_thread, rest = script(FAILING + source, on=None, status=1).stderr.split("ExceptionGroup: both")
    assert_short(in_thread)
    assert "AttributeError" in rest
    assert FULL not in rest
    assert re.findall(r'engine.py", line \d+, in (\S+)', rest) == ["run"]
    assert not (tmp_path / "ignite_debug").exists()


def test_ipython(script, tmp_path):
    launcher = ["-m", "IPython", "--colors=nocolor", "--no-banner", "--HistoryManager.enabled=False"]
    done = script(FAILING + RUN, launcher=launcher, status=1, env={"IPYTHONDIR": str(tmp_path)})
    assert_short(done.stdout)


def test_a_real_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IGNITE_DEV_DEBUG", "1")
    cells = [FAILING + RUN, "import sys, traceback\nprint(*traceback.format_tb(sys.last_traceback))"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, allow_errors=True, resources={"metadata": {"path": tmp_path}}).execute()
    assert_short(re.sub(r"\x1b\[[\d;]*m", "", "\n".join(notebook.cells[0].outputs[-1].traceback)))
    assert FULL in notebook.cells[1].outputs[0].text
    assert len(er.load(tmp_path / "ignite_debug").steps) == 5


def test_pytest(tmp_path):
    (tmp_path / "test_it.py").write_text(FAILING + "def test_it(recording):\n    " + RUN)
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert_short(done.stdout)
