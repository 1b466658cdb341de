"""Findings in one line each: for editors and logs, and as annotations in GitHub's workflows."""

import os
from pathlib import Path

from event_recorder.checks.findings import Finding
from event_recorder.checks.source import file_and_line
from event_recorder.text import printable

_GITHUB_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


def concise(finding: Finding, recording: Path) -> str:
    """`file:line: severity kind message`. A finding without a line has its recording in front."""
    place = finding.location or _relative(recording, _project())
    if found := file_and_line(finding.location):
        place = f"{_relative(found[0], _project())}:{found[1]}"
    return printable(f"{place}: {finding.severity} {finding.kind} {finding.message}")


def github(finding: Finding) -> str:
    """GitHub places an annotation by its path from the top of the checkout."""
    properties = {"title": f"{finding.kind}: {finding.subject}"}
    if found := file_and_line(finding.location):
        checkout = Path(os.environ.get("GITHUB_WORKSPACE") or _project())
        properties |= {"file": _relative(found[0], checkout), "line": str(found[1])}
    listed = ",".join(f"{name}={_escaped(text, '%:,')}" for name, text in properties.items())
    message = _escaped(finding.message, "%")
    if finding.hint:
        message += f"%0AFix: {_escaped(finding.hint, '%')}"
    return f"::{_GITHUB_LEVELS[finding.severity]} {listed}::{message}"


def _escaped(text: str, characters: str) -> str:
    return printable(text).translate({ord(character): f"%{ord(character):02X}" for character in characters})


def _project() -> Path:
    """The nearest folder with a pyproject.toml or a repository, or else the working directory."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "pyproject.toml").exists() or (folder / ".git").exists():
            return folder
    return Path.cwd()


def _relative(path: Path, folder: Path) -> str:
    if path.resolve().is_relative_to(folder.resolve()):
        return path.resolve().relative_to(folder.resolve()).as_posix()
    return str(path)
