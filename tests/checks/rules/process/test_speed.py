import time

from ignite.engine import Events

from event_recorder.checks.rules.process import speed
from tests.checks.cases import healthy, twins
from tests.checks.lab import Batch, Lab, batches


@twins(speed.fetches_take_the_time, subject="lab")
def test_a_generator_that_waits(faulty):
    Lab().fit(1, (time.sleep(0.06 * faulty) or batch for batch in batches(24)))


@twins(speed.iteration_handler_takes_the_time, subject="upload")
def test_an_upload_after_every_iteration(faulty):
    def upload():
        time.sleep(0.06)

    lab = Lab()
    lab.add_event_handler(Events.ITERATION_COMPLETED(every=1 if faulty else 24), upload)
    lab.fit(2)


@healthy(speed.fetches_take_the_time)
def test_once():
    lab = Lab()
    lab.add_event_handler(Events.COMPLETED, lambda: time.sleep(0.5))
    lab.fit(1, (time.sleep(0.5 * (n == 0)) or batch for n, batch in enumerate(batches(24))))


@twins(speed.epoch_handler_takes_the_time, subject="plot")
def test_a_plot_after_every_epoch(faulty):
    def plot():
        time.sleep(2 if faulty else 0.2)

    lab = Lab()
    lab.loss = lambda batch: time.sleep(0.02) or Lab.loss(lab, batch)
    lab.each_epoch(plot).fit()


@healthy(speed.epoch_handler_takes_the_time)
def test_a_handler_whose_time_is_that_of_the_evaluator_it_runs():
    class Slow(Lab):
        def predict(self, engine, batch):
            time.sleep(1)
            return super().predict(engine, batch)

    lab = Slow()
    lab.each_epoch(lab.validate).fit()


class Sleeping(Lab):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def loss(self, batch):
        time.sleep(self.seconds(self.state.iteration))
        return super().loss(batch)


@twins(speed.each_step_takes_longer, says="slowed down steadily")
def test_a_list_that_each_step_goes_through_and_a_machine_that_gets_busy(faulty):
    Sleeping(lambda step: step / 20_000 if faulty else 0.001 + 0.005 * (step > 70)).fit(12)


@healthy(speed.each_step_takes_longer)
def test_batches_that_grow_by_design():
    growing = [Batch(b.x.repeat(1 + n // 8, 1), b.y.repeat(1 + n // 8, 1)) for n, b in enumerate(batches(144))]
    Sleeping(lambda step: step / 20_000).fit(1, growing)


@healthy(speed.iteration_handler_takes_the_time)
def test_a_handler_that_steps_the_optimizer():
    def update():
        time.sleep(0.06)
        lab.optimizer.step()
        lab.optimizer.zero_grad()

    lab = Lab()
    lab.update = lambda loss: loss.backward()
    lab.add_event_handler(Events.ITERATION_COMPLETED, update)
    lab.fit(2)
