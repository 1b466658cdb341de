"""The `dataloader_calls` table: data given to an engine, iterators made, batches fetched."""

import operator
from collections.abc import Callable
from functools import partial

from ignite.engine.deterministic import DeterministicEngine
from ignite.engine.engine import Engine
from ignite.engine.events import Events
from torch.utils.data import RandomSampler, SequentialSampler

from event_recorder.introspect.python import lengths
from event_recorder.introspect.python.objects import field
from event_recorder.introspect.torch.loaders import sampler_of, shuffled_by
from event_recorder.probes.engine.loop import Loop, current_loop
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.run import Run, current_run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.rows import write_site
from event_recorder.runtime.stream import Site, stream
from event_recorder.schema import Channel


def install(patches: Patches) -> None:
    register(patches, Loading)
    patches.wrap(Engine, "set_data", _set_data)
    patches.wrap(Engine, "_setup_dataloader_iter", _make_iterator)
    patches.wrap(DeterministicEngine, "_setup_engine", _make_iterator)
    # Asking for a length would run the user's code, so these listen to those who ask anyway.
    patches.after(Engine, "_get_data_length", _note_length)
    patches.after(SequentialSampler, "__iter__", _note_indices)
    patches.after(RandomSampler, "num_samples", _note_count)


class Loading(Probe):
    """Makes the sites of a run's data. A sampler tells its length only at the first fetch, which corrects them."""

    channel = Channel.EVENTS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._length: int | None = None
        self._latest: dict[str, Site] = {}
        #: A sampler may ask again when it is used up, and is then told the next epoch's length.
        self._awaits_sampler = False

    @contained
    def site(self, call: str, data: object, **columns: object) -> Site:
        if call != "next" or self._length is None:
            self._length = lengths.length_of(data)  # afresh, as a data set may grow between epochs
        if call != "next":
            columns["global_step"] = int(self.run.engine.state.iteration)
            self._latest.pop("next", None)
            self._awaits_sampler = True
        row = {"call": call, "name": self.run.name, "num_loaders": 1, "lengths": [self._length], **columns}
        self._latest[call] = Site("dataloader_calls", row)
        return self._latest[call]

    def sampler_asked(self, sampler: object) -> None:
        data = self.run.engine.state.dataloader
        if not self._awaits_sampler or sampler is not sampler_of(data):
            return
        self._awaits_sampler = False
        if (length := lengths.length_of(data)) == self._length:
            return
        self._length = length
        for call, site in self._latest.items():
            if call != "load" or site.rows[0]["lengths"] == [lengths.UNKNOWN]:
                site.amend(lengths=[length])


def _note_length(length: object, engine: Engine, data: object) -> None:
    if type(length) is int:
        lengths.remember(data, length)


def _note_indices(indices: object, sampler: object) -> None:
    _note_answer(sampler, operator.length_hint(indices, lengths.UNKNOWN))


def _note_count(count: int, sampler: object) -> None:
    if field(sampler, "_num_samples") is None:
        _note_answer(sampler, count)


def _note_answer(sampler: object, samples: int) -> None:
    lengths.remember(field(sampler, "data_source"), samples)
    if (loading := Loading.of(current_run())) is not None:
        loading.sampler_asked(sampler)


def _site(loop: Loop, call: str, data: object, **columns: object) -> Site | None:
    loading = Loading.of(loop)
    return None if loading is None else loading.site(call, data, **columns)


@contained
def note_load(loop: Loop, data: object, origin: str) -> None:
    if (site := _site(loop, "load", data, origin=origin, shuffled_by=shuffled_by(data))) is not None:
        write_site(site)


def _set_data(original: Original, engine: Engine, data: object) -> None:
    __tracebackhide__ = True
    give = partial(original, engine, data)
    if (loop := current_loop(engine)) is not None:
        _load(loop, data, give)
    elif stream.sinks:
        idle = Loop(engine, running=False)
        idle.once(partial(_load, idle, data, give))
    else:
        give()


def _load(loop: Loop, data: object, give: Callable[[], None]) -> None:
    __tracebackhide__ = True
    note_load(loop, data, "set_data")
    _iterate(loop, data, give)


def _make_iterator(original: Original, engine: Engine) -> None:
    __tracebackhide__ = True
    loop, state = current_loop(engine), engine.state
    if loop is None or state.dataloader is None:
        original(engine)
        return
    loop.move(state.epoch, state.iteration + 1)
    _iterate(loop, state.dataloader, partial(original, engine))
    if engine.last_event_name is Events.DATALOADER_STOP_ITERATION and loop.lane.place == loop.place:
        begin_fetch(loop)  # Ignite tries again, with no event


def _iterate(loop: Loop, data: object, make: Callable[[], object]) -> None:
    """Call `make`, which gives the engine `iter(data)`, as an `iter` row."""
    __tracebackhide__ = True
    site = _site(loop, "iter", data)
    loop.lane.call(site.id if site else 0, make, ())
    loop.fetch_site = None


def begin_fetch(loop: Loop) -> None:
    """A fetch lasts until the loop's next event, or an error. The engine's iterator stays the program's own."""
    if loop.fetch_site is None:
        if loop.engine.state.dataloader is None:  # Ignite 0.4 announces a fetch even then
            return
        loop.fetch_site = _site(loop, "next", loop.engine.state.dataloader)
    for observer in loop.observers:
        observer.before_fetch(loop)
    loop.doing = "fetch"
    loop.lane.open(loop.fetch_site.id if loop.fetch_site else 0)


def end_fetch(loop: Loop, status: int) -> None:
    loop.doing, loop.lane.place = None, loop.place
    loop.lane.close(status)
