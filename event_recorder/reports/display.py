"""Text and pages as values that a notebook displays in place."""

import html

from event_recorder.text import plural

#: A notebook keeps its outputs in its file, and becomes slow to open.
_MOST_LINES_DISPLAYED = 2000


class PlainText(str):
    """A string that a notebook or a prompt shows as its lines, rather than quoted."""

    def __repr__(self) -> str:
        lines = self.split("\n")
        left_out = len(lines) - _MOST_LINES_DISPLAYED
        if left_out > 0:
            lines[_MOST_LINES_DISPLAYED:] = [f"... and {plural(left_out, 'more line')}: print() shows all"]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre; overflow: auto; max-height: 48em">{html.escape(repr(self))}</pre>'


class Page(str):
    """The report's HTML."""

    def __repr__(self) -> str:
        return "<Report: a notebook displays it, and report(path) writes it>"

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and the notebook's leave each other alone.
        style = "width: 100%; height: 800px; border: 1px solid #d9dde3"
        return f'<iframe sandbox title="Report" style="{style}" srcdoc="{html.escape(self)}"></iframe>'
