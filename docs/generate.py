"""Write docs/tables.md from the schema, draw the pictures and run the notebooks. Use `make docs`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from playwright.sync_api import sync_playwright

from event_recorder.schema import COMMON, TABLES, Column

DOCS = Path(__file__).absolute().parent
TYPES = {"int": "integer", "ints": "integer list", "bool": "boolean", "time": "timestamp"}


def columns(listed: tuple[Column, ...]) -> list[str]:
    rows = [f"| `{column.name}` | {TYPES.get(column.kind, column.kind)} | {column.meaning} |" for column in listed]
    return ["| Column | Type | Meaning |", "|---|---|---|", *rows, ""]


def tables_page() -> str:
    lines = ["# Tables", "", "<!-- Written by `make docs` from event_recorder/schema.py. -->", ""]
    lines += ["| Table | Channel | One row for each |", "|---|---|---|"]
    lines += [f"| [`{name}`](#{name}) | {table.channel} | {table.row} |" for name, table in TABLES.items()]
    lines += ["", "## In every table", "", *columns(COMMON)]
    for name, table in TABLES.items():
        lines += [f"## {name}", "", *columns(table.own + table.measured)]
    return "\n".join(lines)


def draw(folder: Path) -> None:
    def python(*arguments: str | Path, **variables: str) -> None:
        subprocess.run([sys.executable, *arguments], cwd=folder, env=os.environ | variables, check=True)

    for name, picture in (("train", "workflow.png"), ("faulty", "out-of-order.png")):
        shutil.copy(DOCS.parent / "analysis" / "examples" / f"{name}.py", folder)
        python(f"{name}.py", IGNITE_DEV_DEBUG="1", IGNITE_DEV_DEBUG_RUN=name)
        python("-m", "event_recorder", "graph", "-o", DOCS / "images" / picture)
    python("-m", "event_recorder", "report")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1050, "height": 1305})
        page.goto((folder / "report.html").as_uri())
        page.screenshot(path=DOCS / "images" / "report.png")


def run_notebooks(folder: Path) -> None:
    for path in DOCS.parent.glob("analysis/*.ipynb"):
        nbformat.write(nbclient.execute(nbformat.read(path, 4), cwd=str(folder), record_timing=False), path)


if __name__ == "__main__":
    (DOCS / "tables.md").write_text(tables_page())
    with tempfile.TemporaryDirectory() as temporary:
        draw(Path(temporary))
        run_notebooks(Path(temporary))
