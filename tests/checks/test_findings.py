import json

import pytest
import torch

from tests.checks.lab import Lab, Net, findings_of
from tests.support import recorded


def detached():
    Lab(Net(join=torch.detach)).fit()


def test_the_command_prints_findings_and_ignores_by_kind_and_subject(cli):
    recording = recorded(detached)
    status, out, _ = cli("check", recording.path, "--json")
    (finding,) = json.loads(out)
    assert status == 1
    assert list(finding)[:8] == ["kind", "severity", "subject", "engine", "iteration", "location", "message", "hint"]
    assert "lab.py:" in finding["location"]
    assert "no gradient in 48 steps" in finding["message"]
    ignores = ("Detached_Graph", "detached-graph:body.*", "detached-graph:head.*", "slow-data")
    assert [cli("check", recording.path, "--ignore", ignore)[0] for ignore in ignores] == [0, 0, 1, 1]
    assert "Did you mean detached-graph" in cli("check", recording.path, "--ignore", "detached")[2]
    assert "warning: detached-graph" in cli("show", recording.path)[1].partition("Findings")[2]


def test_a_consequence_is_folded_into_its_cause():
    (finding,) = findings_of(lambda: Lab(Net(torch.nn.Identity()), lr=1.5).fit()).problems
    assert finding.kind == "exploding-gradients"
    assert "It led to non-finite" in finding.message


def test_a_loss_tensor_that_nothing_keeps_is_no_finding():
    class Trainer(Lab):
        def iterate(self, engine, batch):
            self.update(loss := self.loss(batch))
            return loss

    assert not findings_of(lambda: Trainer().fit())


@pytest.mark.parametrize(("options", "said"), [({"level": "events"}, "detached-graph"), ({"every": 5}, "sampled")])
def test_what_could_not_be_checked_is_said(options, said):
    note = findings_of(detached, **options)[-1]
    assert (note.kind, note.severity) == ("not-checked", "note")
    assert said in note.message
