import gc
import socket
from contextlib import contextmanager

import pytest

from event_recorder.probes.data import tensors
from event_recorder.storage import locks, writer


@pytest.fixture(scope="module", autouse=True)
def _without_earlier_tests_sites():
    """A journal grows with the sites that are alive, and these tests count on small ones."""
    tensors._plan.cache_clear()
    gc.collect()


@pytest.fixture
def another_host():
    """Within the block, this is a host that cannot see other hosts' locks, as under Lustre's `localflock`."""

    @contextmanager
    def there():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "another-host")
            patch.setattr(locks, "_lock", lambda descriptor, exclusive: None)
            yield

    return there


@pytest.fixture
def three_journals_a_part(monkeypatch):
    """A journal then holds some 300 idle iterations."""
    monkeypatch.setattr(writer, "JOURNAL_BYTES", 64 << 10)
    monkeypatch.setattr(writer, "JOURNALS_PER_PART", 3)
