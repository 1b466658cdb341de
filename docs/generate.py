"""Write what the schema and the rules say into the pages, draw the pictures and run the notebooks. Use `make docs`.

With the argument `pages`, only the first.
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import nbclient
import nbformat
from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import MONOKAI

from event_recorder import load
from event_recorder.checks import KINDS, builtin_rules, run_checks
from event_recorder.checks.explain import describe
from event_recorder.cli.watch import as_table
from event_recorder.reports.status import Status, finding_lines
from event_recorder.schema import COMMON, EVIDENCE_TABLES, MAIN_TABLES, Column, Table, channel_names

DOCS = Path(__file__).absolute().parent
TYPES = {"int": "integer", "ints": "integer list", "bool": "boolean", "time": "timestamp"}


def columns(listed: tuple[Column, ...]) -> list[str]:
    rows = [f"| `{column.name}` | {TYPES.get(column.kind, column.kind)} | {column.meaning} |" for column in listed]
    return ["| Column | Type | Meaning |", "|---|---|---|", *rows, ""]


def tables_page(title: str, introduction: str, tables: dict[str, Table], ending: list[str]) -> str:
    lines = [f"# {title}", "", "<!-- Written by `make docs` from event_recorder/schema/. -->", "", introduction, ""]
    lines += ["| Table | Channel | One row for each |", "|---|---|---|"]
    for name, table in tables.items():
        channels = " or ".join(f"`{channel}`" for channel in channel_names(table.channel))
        lines.append(f"| [`{name}`](#{name}) | {channels} | {table.row} |")
    lines += ["", *ending]
    for name, table in tables.items():
        lines += [f"## {name}", "", *columns(table.own + table.measured)]
    return "\n".join(lines)


def pages() -> dict[str, str]:
    main = (
        "These keep their names and columns. [The guide](guides/pandas.md) shows how they join."
        "\nThe checks also work from [evidence tables](evidence.md)."
    )
    evidence = (
        "The checks and views work from these, and they are free to change between releases.\n"
        "They also have the columns that are [in every table](tables.md#in-every-table)."
    )
    return {
        "tables.md": tables_page("Main tables", main, MAIN_TABLES, ["## In every table", "", *columns(COMMON)]),
        "evidence.md": tables_page("Evidence tables", evidence, EVIDENCE_TABLES, []),
        "checks.md": checks_page(),
    }


def checks_page() -> str:
    written, marker, _ = (DOCS / "checks.md").read_text("utf-8").partition("from the rules' docstrings. -->\n")
    index = textwrap.fill(", ".join(f"[`{kind}`](#{kind})" for kind in KINDS), 120, break_on_hyphens=False)
    sections = [f"### {kind}\n\n{describe(kind, builtin_rules())}\n" for kind in KINDS]
    return "\n".join([written + marker, index + "\n", *sections])


def draw(folder: Path) -> None:
    def python(*arguments: str | Path, **variables: str) -> None:
        subprocess.run([sys.executable, *arguments], cwd=folder, env=os.environ | variables, check=True)

    for name, picture in (("train", "workflow.png"), ("faulty", "out-of-order.png")):
        shutil.copy(DOCS.parent / "analysis" / "examples" / f"{name}.py", folder)
        python(f"{name}.py", IGNITE_DEV_DEBUG="1", IGNITE_DEV_DEBUG_RUN=name)
        python("-m", "event_recorder", "graph", "-o", DOCS / "images" / picture)
    python("-m", "event_recorder", "report")
    subprocess.run(["dot", "-Tpng", "tables.dot", "-o", "tables.png"], cwd=DOCS / "images", check=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1050, "height": 1305})
        page.goto((folder / "report.html").as_uri())
        page.screenshot(path=DOCS / "images" / "report.png")


def draw_watch(folder: Path) -> None:
    """The screen of `watch` while the spike example is held in its fifth epoch."""
    source = (DOCS.parent / "analysis" / "examples" / "spike.py").read_text()
    hold = "trainer.add_event_handler(Events.ITERATION_STARTED(once=270), lambda: (print('held', flush=True), input()))"
    (folder / "train.py").write_text(source.replace("trainer.run(", f"{hold}\ntrainer.run("))
    variables = os.environ | {"IGNITE_DEV_DEBUG": "1", "IGNITE_DEV_DEBUG_RUN": "digits"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "train.py"], cwd=folder, env=variables, **pipes) as training:
        next(line for line in training.stdout if line == "held\n")
        reader = load(folder / "ignite_debug" / "digits")
        lines = [*Status(reader).look(), *finding_lines(run_checks(reader))]
        training.communicate("\n")
    console = Console(record=True, width=104, file=io.StringIO(), force_terminal=True)
    console.print(as_table([line._replace(text=line.text.replace(f"{folder}/", "")) for line in lines], console))
    style = "margin: 0; padding: 16px; font: 15px/1.35 'DejaVu Sans Mono', monospace; width: max-content"
    page = f'<pre style="{style}; background: {{background}}; color: {{foreground}}">{{code}}</pre>'
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tab.set_content(console.export_html(theme=MONOKAI, code_format=page, inline_styles=True))
        tab.locator("pre").screenshot(path=DOCS / "images" / "watch.png")


def run_notebooks(folder: Path) -> None:
    shutil.copytree(DOCS.parent / "analysis" / "examples", folder / "examples")
    for path in DOCS.parent.glob("analysis/*.ipynb"):
        nbformat.write(nbclient.execute(nbformat.read(path, 4), cwd=str(folder), record_timing=False), path)


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text, "utf-8")
    if sys.argv[1:] == ["pages"]:
        sys.exit()
    with tempfile.TemporaryDirectory() as temporary:
        draw(Path(temporary))
        draw_watch(Path(temporary))
        run_notebooks(Path(temporary))
