"""Which processes share a run folder, given the variables that each launcher sets."""

import os
import secrets
from unittest import mock

import pytest

import event_recorder as er
from event_recorder.settings import Settings
from event_recorder.storage.launch import joining, launchers
from event_recorder.storage.manifest import Manifest
from event_recorder.storage.reader import Reader
from tests.support import rows


def srun(rank, job="4711", step="0", size=2):
    ranks = {"SLURM_PROCID": rank, "SLURM_LOCALID": 0, "SLURM_NTASKS": size}
    return ranks | {"SLURM_JOB_ID": job, "SLURM_STEP_ID": step}


def open_mpi(rank, job="4711"):
    ranks = {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2}
    return ranks | {"PMIX_NAMESPACE": job}


def mpich(rank, job="4711"):
    return {"PMI_RANK": rank, "MPI_LOCALRANKID": 0, "PMI_SIZE": 2, "PBS_JOBID": job}


def horovodrun(rank, job="4711"):
    address = {"HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1", "HOROVOD_GLOO_RENDEZVOUS_PORT": job}
    return address | {"HOROVOD_RANK": rank, "HOROVOD_LOCAL_RANK": 0, "HOROVOD_SIZE": 2}


def by_hand(rank, job="4711"):
    return {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": job}


def torchrun_on_two_nodes(rank, job="4711"):
    return by_hand(rank, job) | {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": 1}


def mpirun_in_an_allocation(rank, job="4711"):
    """Only the ranks on other nodes descend from srun, and its numbers are those of MPI's daemons."""
    return open_mpi(rank, job) | (srun(0, size=1) if rank else {})


LAUNCHERS = [srun, open_mpi, mpich, horovodrun, by_hand, torchrun_on_two_nodes, mpirun_in_an_allocation]


@pytest.fixture
def environ(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", {name: str(v) for name, v in variables.items()})


@pytest.fixture
def start(environ, tmp_path):
    """What an unrelated process with these variables does first. Returns its folder and attempt."""

    def join(variables, name=None):
        environ(variables)
        manifest = joining.describe_process(Settings(), secrets.token_hex(4))
        with joining.join(tmp_path, name, manifest) as (folder, _):
            manifest.write(folder)
        return folder.path, manifest.attempt

    return join


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_share_a_folder_and_jobs_never_do(start, launcher):
    first, other = start(launcher(1)), start(launcher(0, job="4712"))
    assert launchers.ranks() == (0, 0, 2)
    assert Reader(first[0]).missing_ranks() == [0]
    assert start(launcher(0)) == first != other
    assert start(launcher(1, job="4712")) == other
    assert Reader(first[0]).missing_ranks() == []

    again = start(launcher(0))
    assert again[0] not in (first[0], other[0])
    assert start(launcher(1)) == again


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({"SLURM_JOB_ID": 1, "SLURM_PROCID": 0, "SLURM_NTASKS": 4}, id="a batch script"),
        pytest.param(srun(0, step=4294967290), id="salloc's shell"),
        pytest.param(srun(0) | {"SLURM_PTY_PORT": 4000}, id="srun --pty"),
        pytest.param(srun(0) | {"SLURM_STEP_NUM_TASKS": 1}, id="one task of a larger allocation"),
        pytest.param({"RANK": "five", "WORLD_SIZE": "-1"}, id="nonsense"),
        pytest.param({"RANK": 5, "WORLD_SIZE": 2}, id="a rank outside its world"),
    ],
)
def test_a_lone_process_is_not_taken_for_a_rank(start, variables):
    assert start(variables) != start(variables)
    assert launchers.ranks() == (0, 0, 1)


def test_a_new_job_does_not_fill_the_gap_in_an_old_one(start, monkeypatch):
    assert [start(srun(0), "name")[1], start(srun(1, job="4712"), "name")[1]] == [0, 1]
    old = start(by_hand(0))
    monkeypatch.setattr(joining, "_LATECOMER_S", 0)
    assert start(by_hand(1)) != old


@pytest.mark.parametrize("roster", ["kept", "lost", "torn"])
def test_a_rank_reads_no_manifest_of_the_others_unless_the_roster_fails(start, monkeypatch, roster):
    (folder,) = {start(srun(rank, size=4))[0] for rank in range(3)}
    path = folder / ".roster"
    if roster == "lost":
        path.unlink()
    elif roster == "torn":
        path.write_bytes(path.read_bytes()[:-9])
    with mock.patch.object(Manifest, "read", wraps=Manifest.read) as read:
        assert start(srun(3, size=4)) == (folder, 0)
    assert read.call_count == (0 if roster == "kept" else 3)
    assert start(srun(1, size=4))[0] != folder


def test_the_turn_of_a_killed_process_is_taken_over(start, tmp_path, monkeypatch):
    monkeypatch.setattr("event_recorder.storage.locks._ABANDONED_S", 0.01)
    folder, _ = start(srun(0))
    (tmp_path / f".joining-{Reader(folder).manifests[0].launch}").mkdir()
    assert start(srun(1)) == (folder, 0)
    assert not list(tmp_path.glob(".joining-*"))


@pytest.mark.parametrize("launcher", [srun, lambda rank: {"PLACE": rank}], ids=["srun", "no launcher"])
def test_two_real_ranks_share_a_folder(job, tmp_path, launcher):
    source = """
        import os, torch.distributed as dist
        from ignite.engine import Engine
        rank = int(os.environ.get("SLURM_PROCID") or os.environ["PLACE"])
        del os.environ["MASTER_ADDR"]
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        Engine(lambda engine, batch: None).run(range(3))
        dist.barrier()
    """
    job(source, launcher=lambda rank: {name: str(value) for name, value in launcher(rank).items()})
    assert sorted(rows(er.load(tmp_path / "ignite_debug").steps, "global_rank")) == [0, 0, 0, 1, 1, 1]


def test_secrets_stay_out_of_the_manifest(monkeypatch, tmp_path):
    arguments = ["--env=HF_TOKEN=opensesame", "--api-key", "opensesame", '{"password": "opensesame"}', "--token_loss=2"]
    monkeypatch.setattr("sys.argv", ["train.py", *arguments, "https://me:opensesame@localhost/data"])
    with er.record(tmp_path, tags={"note": "wandb_key=opensesame"}) as recording:
        pass
    (manifest,) = recording.path.glob("manifest-*.json")
    assert "opensesame" not in manifest.read_text()
    assert "--token_loss=2" in recording.manifests[0].command


def test_secret_tags_are_masked():
    tags = {"lr": 0.1, "hf_token": "opensesame", "token": ""}
    assert joining.describe_process(Settings(tags=tags), "f").tags == {"lr": 0.1, "hf_token": "***", "token": ""}
