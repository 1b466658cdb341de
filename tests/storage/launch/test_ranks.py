"""Many processes, with torch.distributed as it is: gloo on loopback."""

import json
import os
import shutil
import signal
import time

import pytest

import event_recorder as er
from event_recorder.analysis import stragglers
from tests.support import TRAINING, free_port, needs, posix_only, rows, torchrun

pytestmark = posix_only


def runs_in(tmp_path):
    return sorted(path for path in (tmp_path / "ignite_debug").iterdir() if path.is_dir())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@needs("torch", "2.6", "FSDP2")
def test_ddp_zero_and_fsdp2_under_torchrun(script, tmp_path):
    source = """
        import torch, torch.distributed as dist
        from ignite.engine import Engine, Events
        from torch import nn
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def fit(name, model, optimizer):
            def step(engine, batch):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            trainer = Engine(step)
            trainer.add_event_handler(Events.COMPLETED, lambda: print(name))
            trainer.run(torch.randn(4, 5, 4) + dist.get_rank())

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        ddp = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
        fit("ddp", ddp, torch.optim.SGD(ddp.parameters(), 0.1))
        zero = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
        fit("zero", zero, ZeroRedundancyOptimizer(zero.parameters(), torch.optim.Adam))
        sharded = fully_shard(nn.Linear(4, 2), mesh=init_device_mesh("cpu", (2,)))
        fit("fsdp", sharded, torch.optim.AdamW(sharded.parameters()))
        dist.destroy_process_group()
    """
    assert script(source, launcher=torchrun(), LEVEL="all").stderr.count("event-recorder: ") == 1
    (run,) = runs_in(tmp_path)
    recording = er.load(run)
    assert set(rows(recording.registrations, "global_rank", "local_rank")) == {(0, 0), (1, 1)}
    weights = recording.grad_stats.query("parameter == 'weight'")
    assert sorted(set(rows(weights, "optimizer", "numel", "sharded"))) == [
        ("AdamW", 4, True),
        ("SGD", 8, False),
        ("ZeroRedundancyOptimizer", 8, False),
    ]
    assert len(weights) == len(recording.optimizer_steps) == 24
    assert weights.query("optimizer == 'SGD'").groupby("iteration").norm.nunique().tolist() == [1] * 4
    late = stragglers(recording).dropna()
    assert sorted(rows(late, "global_rank", "iterations")) == [(0, 12), (1, 12)]
    assert recording.check().problems == []
    parted = recording.diff(recording, ranks=(0, 1))
    assert (parted.what, parted.iteration) == ("batch", 1)


def test_a_hang_is_located_from_outside(script, tmp_path, cli):
    source = """
import torch.distributed as dist
dist.init_process_group("gloo")
def report():
    dist.barrier()
if dist.get_rank() == 0:
    trainer.add_event_handler(Events.EPOCH_COMPLETED, report)
trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: trainer.set_data(map(time.sleep, [600])))
trainer.add_event_handler(Events.ITERATION_COMPLETED(once=10), lambda: print("ready", flush=True))
trainer.run(loader, 2)
"""

    def where():
        return json.loads(cli("where", tmp_path / "ignite_debug", "--json")[1])

    job = script(TRAINING + source, launcher=torchrun(), wait=False)
    pids = []
    try:
        assert job.stdout.read(12).count("ready") == 2
        pids = [manifest.pid for manifest in er.load(tmp_path / "ignite_debug").manifests]
        wait_until(lambda: all((rank["seconds"] or 0) > 2 for rank in where()))
        first, second = where()
        line = (TRAINING + source).splitlines().index("    trainer.add_event_handler(Events.EPOCH_COMPLETED, report)")
        assert first["inside"] == f"handler report ({tmp_path}/train.py:{line + 1})"
        assert [first[key] for key in ("global_rank", "state", "engine", "iteration")] == [0, "alive", "trainer", 10]
        assert (second["inside"], second["iteration"]) == ("fetch (next)", 11)
        assert "Not where the others are: rank 0 (1 iteration behind)." in cli("where", tmp_path / "ignite_debug")[1]
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        job.communicate()
    wait_until(lambda: [rank["state"] for rank in where()] == ["dead"] * 2)
    recording = er.load(tmp_path / "ignite_debug")
    assert [(f.kind, f.subject) for f in recording.check("repeated-batches").problems] == [
        ("rank-only-collective", "report")
    ]


def test_idist_parallel_is_one_run(script, tmp_path):
    source = f"""
        import ignite.distributed as idist
        from ignite.engine import Engine
        def train(local_rank):
            Engine(lambda engine, batch: None).run(range(3))
        if __name__ == "__main__":
            with idist.Parallel("gloo", nproc_per_node=2, master_port={free_port()}) as parallel:
                parallel.run(train)
    """
    script(source)
    (run,) = runs_in(tmp_path)
    assert sorted(rows(er.load(run).steps, "global_rank", "local_rank")) == [(0, 0)] * 3 + [(1, 1)] * 3


def test_children_join_their_launch_workers_write_nothing_and_launches_never_mix(script, tmp_path):
    source = """
        import multiprocessing, sys, torch
        from ignite.engine import Engine
        def train(count):
            Engine(lambda engine, batch: None).run(range(count))
        def collate(batch):
            train(50)
            return batch
        if __name__ == "__main__":
            Engine(lambda engine, batch: None).run(torch.utils.data.DataLoader([1], collate_fn=collate, num_workers=1))
            child = multiprocessing.get_context(sys.argv[1]).Process(target=train, args=[len(sys.argv[1])])
            child.start()
            child.join()
            train(1)
    """
    for job in [script(source, method, wait=False) for method in ("fork", "spawn")]:
        job.communicate()
        assert job.returncode == 0
    recordings = [er.load(run) for run in runs_in(tmp_path)]
    assert sorted(sorted(r.steps.groupby("process").size()) for r in recordings) == [[2, 4], [2, 5]]
    assert {process.state for recording in recordings for process in recording.processes()} == {"ended"}


def test_an_elastic_restart_is_the_next_attempt(script, tmp_path):
    source = "trainer.run(loader[: 3 + int(os.environ['TORCHELASTIC_RESTART_COUNT'])])\n"
    source += "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    script(TRAINING + source, launcher=torchrun("--nproc-per-node=1", "--max-restarts=1"))
    (run,) = runs_in(tmp_path)
    assert [rows(er.load(run, attempt=n).steps, "attempt") for n in ("latest", 0)] == [[1] * 4, [0] * 3]
    with pytest.raises(er.RecordingError, match=r"no attempt 2; it has \[0, 1\]"):
        er.load(run, attempt=2)


def test_nodes_join_by_name_copied_folders_load_as_one_and_a_reused_name_is_a_new_attempt(script, tmp_path):
    def node(rank, folder):
        source = "from ignite.engine import Engine\nEngine(lambda engine, batch: None).run([0])"
        script(source, RUN="job", DIR=folder, env={"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "3"})

    node(0, "shared")
    node(1, "shared")
    node(2, "apart")
    shutil.copytree(tmp_path / "apart/job", tmp_path / "shared/job", dirs_exist_ok=True)
    assert sorted(rows(er.load(tmp_path / "shared").steps, "global_rank", "attempt")) == [(0, 0), (1, 0), (2, 0)]
    node(1, "shared")
    assert rows(er.load(tmp_path / "shared").steps, "global_rank", "attempt") == [(1, 1)]
