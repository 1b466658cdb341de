from event_recorder.checks.rules.engine import failures
from event_recorder.checks.rules.process import ranks
from tests.checks.cases import faulty, healthy, twins

JOB = """
import os, time, torch, torch.distributed as dist
from ignite.engine import Engine, Events
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
data = torch.randn(2, 12, 8, 4)
def learn(batch):
    model(batch).square().mean().backward()
def step(engine, batch):
    optimizer.zero_grad()
    learn(batch)
    optimizer.step()
trainer = Engine(step)
"""


@twins(ranks.weights_differ_between_ranks, subject="rank 1", iteration=1, says="not averaged")
def test_ranks_that_never_average_and_ranks_that_do_now_and_then(faulty, job):
    source = f"""
def learn(batch):
    with model.no_sync():
        model(batch).square().mean().backward()
@trainer.on(Events.ITERATION_COMPLETED(every=3))
def average():
    for parameter in [] if {faulty} else model.parameters():
        dist.all_reduce(parameter.data.div_(2))
trainer.run(data[rank], 2)
"""
    job(JOB + source)


@faulty(ranks.ranks_get_the_same_batches, subject="trainer", iteration=1)
def test_data_that_is_not_sharded(job):
    job(JOB + "trainer.run(data[0], 1)")


@faulty(ranks.handler_has_a_lone_collective, subject="report", effects=["run-failed"])
def test_a_reduction_on_rank_zero_alone(job):
    source = """
def report():
    dist.all_reduce(torch.ones(1))
if rank == 0:
    trainer.add_event_handler(Events.COMPLETED, report)
trainer.run(data[rank], 1)
"""
    job(JOB + source, statuses=None)


@faulty(ranks.handler_has_a_lone_collective, subject="report", effects=["run-failed"])
def test_a_rank_that_is_killed_while_it_waits(job):
    source = """
import signal
pids = [None, None]
dist.all_gather_object(pids, os.getpid())
def report():
    open("waiting", "w").close()
    dist.all_reduce(torch.ones(1))
if rank == 0:
    trainer.add_event_handler(Events.COMPLETED, report)
trainer.run(data[rank], 1)
while not os.path.exists("waiting"):
    time.sleep(0.01)
os.kill(pids[0], signal.SIGKILL)
"""
    job(JOB + source, statuses=None)


@faulty(failures.exception_ends_the_run, subject="KeyError", effects=["run-failed"], says="Seen on rank 1")
def test_one_rank_raises_and_takes_the_other_with_it(job):
    source = """
@trainer.on(Events.ITERATION_COMPLETED(once=3))
def look_up():
    return {0: "known"}[rank]
trainer.run(data[rank], 1)
"""
    job(JOB + source, statuses=None)


@faulty(failures.collective_ends_the_run, subject="collective")
def test_a_rank_with_fewer_batches_leaves_the_other_alone(job):
    job(JOB + "trainer.run(data[rank][: 12 - rank], 1)", statuses=None)


@faulty(failures.rank_is_missing, subject="rank 1")
def test_a_rank_that_never_reaches_its_engine(job):
    job(JOB + "rank or Engine(lambda engine, batch: None).run(range(3))")


@healthy(
    ranks.ranks_get_the_same_batches,
    ranks.handler_has_a_lone_collective,
    ranks.rank_is_held_up_before_its_engine,
    failures.collective_ends_the_run,
    failures.rank_is_missing,
)
def test_a_reduction_on_all_ranks_and_a_handler_on_one(job):
    source = """
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: dist.all_reduce(torch.ones(1)))
if rank == 0:
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: print("epoch"))
trainer.run(data[rank], 2)
"""
    job(JOB + source)


@faulty(ranks.rank_is_held_up_before_its_engine, subject="rank 1", effects=["run-failed"])
def test_one_rank_waits_for_something_of_its_own_before_the_run(job):
    source = """
import datetime
impatient = dist.new_group(timeout=datetime.timedelta(seconds=0.3))
if rank == 1:
    dist.barrier()
trainer.add_event_handler(Events.STARTED, lambda: dist.barrier(impatient))
trainer.run(data[rank], 1)
"""
    job(JOB + source, statuses=None)


@faulty(ranks.weights_differ_between_ranks, severity="note")
def test_tasks_that_form_no_group(job):
    job("""
        import os, torch
        from ignite.engine import create_supervised_trainer
        torch.manual_seed(int(os.environ["RANK"]))
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        data = [(x, x[:, :1]) for x in torch.randn(4, 8, 2)]
        create_supervised_trainer(model, optimizer, torch.nn.MSELoss()).run(data)
    """)
