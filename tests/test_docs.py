"""The README, the pages under docs/ and the notebooks say what is so: their examples run, and their lists are whole."""

import inspect
import re
import runpy
import shlex
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

import event_recorder as er
from event_recorder.cli.parser import parse
from event_recorder.settings import VARIABLES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def page(name):
    return (ROOT / name).read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def python_in(name):
    return blocks(page(name), "python")


def test_examples_that_read_a_recording(script):
    script(page("analysis/examples/train.py"))
    names = ("README.md", "docs/recording.md", "docs/checks.md", "docs/debugging.md")
    examples = [block for name in names for block in python_in(name) if "def test_" not in block]
    assert "output: float = 0.5" in script("\n".join(examples), on=None).stderr


def test_testing_examples(pytester):
    source = "\n".join(
        [*python_in("docs/guides/test-handlers.md"), *(b for b in python_in("README.md") if "def test_" in b)]
    )
    first, second = (f"    trainer.add_event_handler(Events.EPOCH_COMPLETED, {f})\n" for f in ("validate", "save_best"))
    pytester.makepyfile(test_right=source, test_wrong=source.replace(first + second, second + first))
    result = pytester.runpytest_subprocess("test_right.py", "test_wrong.py::test_validation_comes_before_saving")
    result.assert_outcomes(passed=source.count("def test_"), failed=1)
    (failure,) = blocks(page("docs/guides/test-handlers.md"), "text")
    for line in failure.splitlines():
        assert line in result.stdout.str()


def test_the_recipes_for_a_table_a_probe_and_a_check(script, tmp_path):
    table, probe, check = python_in("docs/architecture.md")
    package = Path(shutil.copytree(ROOT / "event_recorder", tmp_path / "event_recorder"))
    for file, old, new in (
        ("schema/engine.py", "EVIDENCE = (\n", f"EVIDENCE = (\n{table},"),
        ("probes/__init__.py", "_MODULES = (\n", '_MODULES = (\n"process.seeds",'),
    ):
        (package / file).write_text((package / file).read_text().replace(old, new))
    (package / "probes" / "process" / "seeds.py").write_text(probe)
    (package / "checks" / "rules" / "reseeding.py").write_text(check)
    source = """
        import event_recorder as er, torch
        from ignite.engine import Engine
        recordings = []
        for seed in (7, 8):
            with er.record() as recording:
                Engine(lambda engine, batch: torch.manual_seed(seed) and None).run([0], 3)
            recordings.append(recording)
        print(recordings[0].check(), recordings[0].trace(), recordings[0].diff(recordings[1]))
    """
    printed = script(source, on=None).stdout
    assert "The step sets the seed to 7." in printed
    assert "seeds torch with 7" in printed
    assert "iteration 1, in the seed: 7" in printed


def test_the_readme_shows_the_output_of_the_spike_guide():
    (replayed,) = blocks(page("README.md"), "text")
    assert replayed in page("docs/guides/spike.md")


def documented_calls():
    """Each `name(...)` in the pages' running text whose name is public, with its function and its arguments."""
    owners = {"er": er, "event_recorder": er, "analysis": er.analysis, "recording": er.Recording}
    public = {name: getattr(one, name) for one in (er, er.testing, er.analysis) for name in one.__all__}
    public = {name: one for name, one in vars(er.Recording).items() if name[0] != "_"} | public
    for path in PAGES:
        for owner, name, text in re.findall(r"`(?:(\w+)\.)?(\w+)\(([^`]*)\)`", path.read_text()):
            function = getattr(owners[owner], name) if owner in owners else None if owner else public.get(name)
            if inspect.isfunction(function):
                arguments = re.findall(r'(?:[^,"([]|"[^"]*"|[([][^])]*[])])+', text)
                yield f"{path.name}: {name}({text})", function, [one.strip() for one in arguments]


def test_documented_signatures_fit_the_code():
    calls = list(documented_calls())
    assert len(calls) > 50
    for text, function, arguments in calls:
        parameters = inspect.signature(function).parameters
        positional = [name for name, one in parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
        names = [argument.partition("=")[0] for argument in arguments]
        keywords = [name for name, argument in zip(names, arguments, strict=True) if "=" in argument]
        if "*" in names:
            assert [name for name in names if name != "*"] == list(parameters), text
        elif names[:1] in (["recording"], ["recordings"]) and positional[0] != "self":  # a whole signature
            assert names[1:] == positional[1 : len(names)], text
        given = ["self"] * ("self" in parameters) + [name for name in names if name not in (*keywords, "...")]
        if "*" not in names:
            inspect.signature(function).bind_partial(*given, **dict.fromkeys(keywords))


def test_commands_and_variables_are_valid():
    lines = [line for path in PAGES for block in blocks(path.read_text(), "sh") for line in block.splitlines()]
    assert len(lines) > 20
    for words in (shlex.split(line.removesuffix("&"), comments=True) for line in lines):
        if words[0] == "event-recorder":
            parse(words[1:])
        for name, _, value in (word.partition("=") for word in words if word.startswith("IGNITE_")):
            VARIABLES[name][1](value)


def test_the_lists_are_whole():
    recording = page("docs/recording.md")
    assert re.findall(r"^\| `(IGNITE_\w+)` \|", recording, re.MULTILINE) == list(VARIABLES)
    for module in (er, er.testing, er.analysis):
        row = re.search(rf"^\| `{module.__name__}` \|(.*)", recording, re.MULTILINE)[1]
        assert sorted(re.findall(r"`(\w+)`", row)) == sorted(module.__all__)
    for name, text in runpy.run_path(ROOT / "docs" / "generate.py")["pages"]().items():
        assert page(f"docs/{name}") == text, "run make docs"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", ["tour", "slow", "nan", "sweep"])
def test_notebooks_run(name, tmp_path):
    notebook = nbformat.read(ROOT / "analysis" / f"{name}.ipynb", 4)
    shutil.copytree(ROOT / "analysis" / "examples", tmp_path / "examples")
    nbclient.execute(notebook, cwd=tmp_path, timeout=240)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
