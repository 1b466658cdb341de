"""Where handlers are said to come from."""

import re

import event_recorder as er

FRAMEWORK = """
from ignite.engine import Engine, Events

class Saver:
    def attach(self, engine):
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.save)
        engine.add_event_handler(Events.COMPLETED, self.save)
    def save(self): ...

class Validation(Saver):
    def __init__(self, evaluator): ...

class Workflow(Engine):
    def __init__(self, handlers):
        super().__init__(lambda engine, batch: None)
        for handler in handlers:
            handler.attach(self)
"""

USER = """\
import sys; sys.path.append("site-packages")
from framework import Saver, Validation, Workflow
for_evaluator = [Saver()]
handlers = [
    Saver(),
    Saver(),
]
evaluator = Workflow(for_evaluator)
handlers.append(Validation(evaluator))
def make():
    return Saver()
trainer = Workflow(handlers)
other = Workflow([make()])
trainer.run([0])
"""


def test_a_handler_that_a_framework_attaches_is_at_the_line_that_made_it(script, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "framework.py").write_text(FRAMEWORK)
    script(USER.replace('"site-packages"', repr(str(tmp_path / "site-packages"))))
    attached = er.load(tmp_path / "ignite_debug").registrations.query("event == 'COMPLETED'")
    # Several lines make a Saver, so the line that attached each stands in.
    assert [int(location.rpartition(":")[2]) for location in attached.location] == [8, 12, 12, 9, 13]


def test_a_notebooks_handler_is_at_its_cell(script):
    source = r"""
        from IPython.core.interactiveshell import InteractiveShell
        for cell in (
            "import event_recorder as er; from ignite.engine import Engine, Events",
            "trainer = Engine(lambda engine, batch: None)\n@trainer.on(Events.STARTED)\ndef early(): ...",
            "with er.record() as recording:\n    trainer.on(Events.STARTED)(lambda: 1)\n    trainer.run([0])",
            "print(recording.trace())",
        ):
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
    """
    printed = script(source, on=None, env={"IPYTHONDIR": "ipython"}).stdout
    assert re.findall(r"(\S+)  \((.*)\)", printed) == [("early", "Cell In[2]:2"), ("<lambda>", "Cell In[3]:2")]
