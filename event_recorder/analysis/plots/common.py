"""What all plots share: their recordings, their axes and their labels."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from event_recorder.errors import SettingError, optional
from event_recorder.storage.reader import Reader
from event_recorder.text import printable, shorten
from event_recorder.views.tables import Tables, each_process, main_process

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Axes
else:  # matplotlib is optional
    Axes = Any

#: One recording, several, or several by the labels that they should have.
Recordings = Reader | Iterable[Reader] | Mapping[str, Reader]
RED = "#e4002b"


def labelled(recordings: Recordings) -> dict[str, Tables]:
    """The first process of each recording, by label. A recording given alone has an empty one."""
    if isinstance(recordings, Mapping):
        found = {str(label): first_process(recording) for label, recording in recordings.items()}
    elif isinstance(recordings, Iterable) and not isinstance(recordings, str):
        processes = [first_process(recording) for recording in recordings]
        found = dict(zip(_labels(processes), processes, strict=True))
    else:
        found = {"": first_process(recordings)}
    if not found:
        raise SettingError("there are no recordings to plot")
    return found


def first_process(recording: Any) -> Tables:
    """The first that took a step. The report gives its own, whose views have been computed."""
    if isinstance(recording, Tables):
        return recording
    if not hasattr(recording, "pinned"):
        raise TypeError(f"this plot needs a Recording, as from event_recorder.load(), not {type(recording).__name__}")
    return main_process(each_process(recording))


def _labels(processes: list[Tables]) -> list[str]:
    """The tags in which the runs differ, if those tell all apart; else their names, else their paths."""
    tags = [tables.manifest.tags for tables in processes]
    paths = [tables.reader.folder.path for tables in processes]
    keys = dict.fromkeys(key for own in tags for key in own)
    differing = [key for key in keys if any(own.get(key) != tags[0].get(key) for own in tags)]
    by_tags = [
        ", ".join(key if own[key] is True else f"{key}={own[key]}" for key in differing if key in own) for own in tags
    ]
    names = [path.name for path in paths]
    by_folder = [f"{path.parent.name}/{path.name}" for path in paths]
    for labels in (by_tags, names, by_folder):
        if all(labels) and len(set(labels)) == len(labels):
            return labels
    return [f"{name} ({number + 1})" for number, name in enumerate(names)]


def plain(label: object) -> str:
    """Matplotlib would take `$` for mathematics, and hide a legend entry that begins with `_`."""
    text = shorten(printable(str(label)), 80).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def prepare(ax: Axes | None, title: str, xlabel: str = "iteration", height: float = 3.6) -> Axes:
    axes: Axes = ax or optional("matplotlib.pyplot").subplots(figsize=(9, height), layout="constrained")[1]
    axes.set_title(plain(title), loc="left")
    axes.set_xlabel(xlabel)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def say_missing(ax: Axes, text: str) -> Axes:
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", color="gray")
    ax.set(xticks=[], yticks=[], xlabel="")
    return ax


def label_rows(ax: Axes, names: list[str]) -> None:
    """As many of the names as there is room for."""
    room = max(4, int(ax.bbox.height / ax.figure.dpi * 9))
    step = -(-len(names) // room)
    ax.set_yticks(range(0, len(names), step), [plain(name) for name in names[::step]], fontsize="x-small")


def height_for_rows(count: int) -> float:
    """In inches."""
    return min(16.0, max(2.6, 1.2 + 0.16 * count))
