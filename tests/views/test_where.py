"""`where` for jobs with many ranks, some of which left nothing. tests/storage has it on real hangs and kills."""

import json
import shutil
import threading
from pathlib import Path

from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.views.where import where
from tests.support import idle


def test_ranks_in_one_place_share_a_line_and_missing_ones_are_named(tmp_path, cli):
    with er.record(tmp_path) as recording:
        trainer = Engine(idle)
        trainer.run(range(3))
    (path,) = recording.path.glob("manifest-*.json")
    stated = json.loads(path.read_text()) | {"world_size": 40, "parts": {}}
    path.unlink()
    for rank in set(range(40)) - {5, 38, 39}:
        position = stated["position"] | ({"iteration": 2, "root_iteration": 2} if rank == 9 else {})
        own = stated | {"global_rank": rank, "position": position}
        path.with_name(f"manifest-rank{rank}.json").write_text(json.dumps(own))

    assert cli("where", recording.path)[1].splitlines()[-4:] == [
        "ranks 0-4, 6-8, 10-37: ended; trainer, epoch 1, iteration 3",
        "rank 9: ended; trainer, epoch 1, iteration 2",
        "ranks 5, 38-39: missing; no engine has started there, or it records into another folder",
        "The ranks disagree. Not where the others are: rank 9 (1 iteration behind).",
    ]
    listed = json.loads(cli("where", recording.path, "--json")[1])
    assert [rank["global_rank"] for rank in listed if rank["state"] == "missing"] == [5, 38, 39]


def test_a_killed_rank_is_located_although_another_is_missing(tmp_path):
    run = shutil.copytree(Path(__file__).parent.parent / "data" / "format1-killed", tmp_path / "run")
    (path,) = run.glob("manifest-*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"world_size": 2}))
    said = repr(er.load(run).check())
    assert "rank 1 never started an engine" in said
    assert "killed" in said


def test_a_call_in_flight_is_found_among_the_rows_of_other_threads(recording):
    trainer, seen = Engine(idle), []

    @trainer.on(Events.ITERATION_COMPLETED(once=3))
    def wait():
        other = threading.Thread(target=Engine(idle).run, args=[range(7)])
        other.start()
        other.join()
        seen.extend(where(recording))

    trainer.run(range(5))
    (found,) = seen
    assert (found.state, found.engine, found.iteration) == ("alive", "trainer", 3)
    assert found.inside.partition(" (")[0].endswith("wait")
