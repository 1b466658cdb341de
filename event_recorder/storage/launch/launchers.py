"""What launchers tell a process: its rank, and which job it belongs to.

Nothing here starts a collective or imports torch.
"""

import os
import socket
import sys
from dataclasses import dataclass
from typing import NamedTuple


class Ranks(NamedTuple):
    global_rank: int = 0
    local_rank: int = 0
    world_size: int = 1


@dataclass(frozen=True)
class Job:
    """Processes that were started together, perhaps on several hosts."""

    #: The same in all of them.
    identity: str
    #: If not, an earlier or a later job may have the same identity.
    is_unique: bool


@dataclass(frozen=True)
class _Launcher:
    """The variables in which a launcher states each fact."""

    rank: str
    world_size: str
    local_rank: str
    job: tuple[str, ...] = ()

    def ranks(self) -> Ranks | None:
        rank, world_size = number(self.rank), number(self.world_size)
        if world_size is None or (rank or 0) >= world_size:
            return None
        return Ranks(rank or 0, number(self.local_rank) or 0, world_size)


_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_PMIX_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports")
#: Innermost first: torchrun may be started by mpirun, and mpirun by srun.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK"),  # torchrun, ignite.distributed, DeepSpeed, Kubeflow
    _Launcher("XRT_SHARD_ORDINAL", "XRT_SHARD_WORLD_SIZE", "XRT_SHARD_LOCAL_ORDINAL"),
    _Launcher("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK"),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", _PMIX_JOB),
    _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    _Launcher("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK", ("PMIX_NAMESPACE",)),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", ("PMI_JOBID", "PALS_APID")),  # MPICH, Intel MPI, Cray
)
_SLURM = (
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", _SLURM_STEP),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", _SLURM_STEP),
)
#: SLURM numbers its batch, external and interactive steps from here.
_SPECIAL_STEPS = 0xFFFFFFF0
_MEETING_POINTS = (
    ("MASTER_ADDR", "MASTER_PORT"),
    ("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
)
_ALLOCATIONS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "TORCHELASTIC_RUN_ID")


def number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() and len(text) < 19 else None


def ranks() -> Ranks:
    """This process's place in its job. A process group knows better than the variables."""
    stated = next((found for launcher in _launchers() if (found := launcher.ranks())), None)
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        rank = distributed.get_rank()
        return Ranks(rank, _local_rank(default=rank), distributed.get_world_size())
    return _ranks_known_to_ignite() or (stated or Ranks())._replace(local_rank=_local_rank(default=0))


def _local_rank(default: int) -> int:
    stated = (number(launcher.local_rank) for launcher in _launchers())
    return next((rank for rank in stated if rank is not None), default)


def _ranks_known_to_ignite() -> Ranks | None:
    """Horovod and XLA, once `ignite.distributed` has set them up. Its public functions could start a collective."""
    model = getattr(sys.modules.get("ignite.distributed.utils"), "_model", None)
    if model is None or model.name not in ("horovod-dist", "xla-dist"):
        return None
    try:
        return Ranks(int(model.get_rank()), int(model.get_local_rank()), int(model.get_world_size()))
    except ValueError:  # Horovod has been shut down
        return None


def _launchers() -> tuple[_Launcher, ...]:
    """A batch script and an interactive shell see SLURM's variables too, but are one process and not a rank."""
    step = number("SLURM_STEP_ID")
    started_by_srun = step is not None and step < _SPECIAL_STEPS and "SLURM_PTY_PORT" not in os.environ
    return _LAUNCHERS + _SLURM if started_by_srun else _LAUNCHERS


def torchrun_agent() -> str | None:
    """Names the torchrun that started this process. It stays the same through elastic restarts."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    # torchrun gives each launch a folder: <folder>/attempt_<n>/<rank>/error.json
    folder = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")[0]
    return f"{socket.gethostname()} {folder or os.getppid()}"


def job() -> Job | None:
    """The job, if it has processes that are not of this one's family (see `launch.family_key`)."""
    world_size = ranks().world_size
    if world_size == 1 or (torchrun_agent() and number("LOCAL_WORLD_SIZE") == world_size):
        return None
    for launcher in _launchers():
        stated = launcher.ranks()
        if stated is not None and stated.world_size > 1 and any(_values(launcher.job)):
            return Job(repr(_values(launcher.job)), is_unique=True)
    # No two jobs meet at one address at one time. Without an address, the command must tell them apart.
    address = next((_values(names) for names in _MEETING_POINTS if all(_values(names))), None)
    if address is not None:
        return Job(repr((world_size, address)), is_unique=False)
    return Job(repr((world_size, _values(_ALLOCATIONS), _store_address() or sys.argv)), is_unique=False)


def _values(variables: tuple[str, ...]) -> list[str]:
    return [os.environ.get(variable, "") for variable in variables]


def _store_address() -> str | None:
    """Where the process group met, if it was given an `init_method` instead of variables."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    store = distributed.distributed_c10d._get_default_store()
    while isinstance(store, distributed.PrefixStore):
        store = store.underlying_store
    if isinstance(store, distributed.TCPStore):
        return f"{store.host}:{store.port}"
    return str(store.path) if isinstance(store, distributed.FileStore) else None
