import contextlib
import re

import pytest
import torch
from ignite.engine import Events
from torch.utils.data import DataLoader, TensorDataset

import event_recorder as er
from tests.checks.supervised import blobs, engines, fit, shuffled


def test_findings_give_the_indices_of_a_bad_batch():
    def message(kind, x, y):
        torch.manual_seed(0)
        loader = DataLoader(TensorDataset(x, y), 4, shuffle=True)
        with er.record() as recording, contextlib.suppress(IndexError):
            fit(loader, epochs=1, prepare_batch=lambda batch, **_: (batch[0] / batch[0].std(1, keepdim=True), batch[1]))
        (finding,) = [one for top in recording.check() for one in (top, *top.effects) if one.kind == kind]
        return re.search(r"the loader's data set: ([\d, ]+)\.", finding.message)[1].split(", ")

    x, y = blobs(40)
    assert message("non-finite", x.index_fill(0, torch.tensor(27), torch.nan), y) == ["27"]
    assert "5" in message("non-finite", x.index_fill(0, torch.tensor(5), 0), y)
    assert "13" in message("run-failed", x, y.index_fill(0, torch.tensor(13), 99))


def test_a_failed_fetch_is_told_from_the_step_before():
    class Files(TensorDataset):
        def __getitem__(self, index):
            if index == 9:
                raise OSError("truncated file")
            return super().__getitem__(index)

    with pytest.raises(OSError, match="truncated"), er.record() as recording:
        fit(DataLoader(Files(*blobs(40)), 4))
    (finding,) = recording.check().problems
    assert "being fetched holds these indices of the loader's data set: 8, 9, 10, 11." in finding.message


def test_an_error_in_a_handler_names_no_batch():
    trainer, _ = engines()
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError), er.record() as recording:
        trainer.run(shuffled(*blobs(96)))
    (finding,) = recording.check().problems
    assert "indices" not in finding.message
