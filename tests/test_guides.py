"""Each guide, carried out from top to bottom in a copy of analysis/examples.

A `text` block is an excerpt of what the block before it printed. A command exits with 0, or as its comment says.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
GUIDES = [path for path in sorted(ROOT.glob("docs/guides/*.md")) if "def test_" not in path.read_text("utf-8")]


def words(text):
    """Without the folders, numbers and units, which vary."""
    return re.findall(r"[a-z_]{3,}", re.sub(r"\S*/", "", text), re.IGNORECASE)


@pytest.fixture
def shell(tmp_path, monkeypatch, warm, cli):
    """Runs one line of a guide, and returns what it printed. A line that ends in `&` runs until it has printed."""
    shutil.copytree(ROOT / "analysis" / "examples", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(line):
        arguments = shlex.split(line, comments=True)
        environment = os.environ | {"IGNITE_DEV_DEBUG_STRICT": "1"}
        while "=" in arguments[0]:
            environment |= [arguments.pop(0).split("=")]
        arguments = [sys.executable if word == "python" else word for word in arguments]
        if arguments[-1] == "&":
            process = stack.enter_context(subprocess.Popen(arguments[:-1], env=environment, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            return process.stdout.readline().decode()
        if arguments[0] == "event-recorder":
            status, *printed = cli(*arguments[1:])
        else:
            if "baselines" in line:  # a fork has less resident memory than the run that they are compared with
                done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
            else:
                (done,) = warm.run(arguments[1:], tmp_path, [environment])
            status, *printed = done.returncode, done.stdout, done.stderr
        assert status == int(line.partition("# exits with")[2] or 0), printed
        return "".join(printed)

    with ExitStack() as stack:
        yield run


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_a_guide_shows_real_output(guide, shell, capsys, program):
    program("dot")
    names, printed = {}, ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", guide.read_text("utf-8"), re.DOTALL | re.MULTILINE):
        if language == "sh":
            *_, printed = map(shell, block.splitlines())
        elif language == "python":
            exec(block, names)
            printed = capsys.readouterr().out
        elif language == "toml":
            Path("pyproject.toml").write_text(block)
        elif language == "yaml":
            shell(re.search("run: (event-recorder run .*)", block)[1])
        elif language == "text":
            if sys.version_info < (3, 11):  # it places a decorator's call on the line of the `def`
                block = re.sub("> @.*", "", block)
            remaining = iter(words(printed))
            assert all(word in remaining for word in words(block)), printed
