from event_recorder.checks.rules.process import setup
from tests.checks.cases import twins
from tests.support import TRAINING

JOB = (
    TRAINING
    + """
from datetime import timedelta
import torch.distributed as dist
from ignite.handlers import DiskSaver
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
loader = [(x + dist.get_rank(), y + 4 * dist.get_rank()) for x, y in loader]
model = nn.parallel.DistributedDataParallel(model)
def give_up():  # as the launcher would, after a long timeout
    open(f"stuck{dist.get_rank()}", "w").close()
    while not (os.path.exists("stuck0") and os.path.exists("stuck1")):
        time.sleep(0.01)
    os._exit(1)
if "--everywhere" not in sys.argv:
    dist.new_group = lambda *args, **kwargs: give_up()
    trainer.add_event_handler(Events.STARTED, give_up)
if dist.get_rank() == 0 or "--everywhere" in sys.argv:
    DiskSaver("checkpoints")
trainer.run(loader)
"""
)


@twins(setup.rank_waits_before_its_first_run, subject="rank 0", says="DiskSaver", also=["run-failed"])
def test_a_saver_is_made_on_one_rank(faulty, job):
    job(JOB, *[] if faulty else ["--everywhere"], statuses=(1, 1) if faulty else (0, 0))
