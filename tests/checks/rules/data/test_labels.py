import torch
from ignite.engine import Events
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from event_recorder.checks.rules.data import labels as rules
from event_recorder.probes.data import passes
from tests.checks.cases import faulty, healthy, twins
from tests.checks.supervised import blobs, engines, fit, ordered, shuffled

ORDER = rules.classes_come_one_after_another, rules.batches_come_class_by_class


def by_class(x, y):
    return x[y.argsort()], y.sort().values


@twins(rules.classes_come_one_after_another, iteration=1, says="4 classes and changes 3 times in 320 samples")
def test_a_folder_for_each_class(faulty):
    fit(DataLoader(TensorDataset(*by_class(*blobs())), 16, shuffle=not faulty))  # fault


@faulty(rules.classes_come_one_after_another)
def test_classes_smaller_than_a_batch():
    fit(ordered(*by_class(*blobs(classes=40))), model=nn.Linear(20, 40), lr=0.5)


@faulty(rules.classes_come_one_after_another)
def test_positives_then_negatives_with_a_loss_by_hand():
    x, y = by_class(*blobs(classes=2))
    fit(ordered(x.flip(0), y.flip(0)), loss=lambda logits, y: -logits.log_softmax(1).gather(1, y[:, None]).mean())


@twins(rules.batches_come_class_by_class, iteration=1, says="none of the 4 classes comes back")
def test_the_first_class_outlasts_the_hashing(faulty, monkeypatch):
    monkeypatch.setattr(passes, "MOST_BATCHES", 4)
    fit(DataLoader(TensorDataset(*by_class(*blobs())), 8, shuffle=not faulty), epochs=1)  # fault


@healthy(*ORDER)
def test_rare_positives_that_lie_together():
    x, _ = blobs()
    y = (torch.arange(320) >= 310).float()[:, None]
    fit(ordered(x + y, y, size=16), model=nn.Linear(20, 1), loss=nn.BCEWithLogitsLoss())


@healthy(*ORDER)
def test_a_time_series_whose_states_recur():
    x, _ = blobs()
    state = torch.arange(320) // 40 % 2
    fit(ordered(x + state[:, None], state, size=8), model=nn.Linear(20, 2))


@healthy(*ORDER)
def test_a_forecast_of_a_rising_count():
    x, _ = blobs()
    count = (torch.arange(320) // 80).float()[:, None]
    fit(ordered(x + count / 3, count, size=16), model=nn.Linear(20, 1), loss=nn.MSELoss(), lr=0.01)


@healthy(*ORDER)
def test_batches_sorted_by_length():
    x, y = blobs()
    fit(ordered(x, y, torch.arange(320) // 80, size=16), prepare_batch=lambda batch, **_: batch[:2])


@twins(rules.equal_inputs_have_different_labels, subject="batch.1", says="only 160 different inputs")
def test_both_classes_read_one_file(faulty):
    x, _ = blobs(160)
    data = TensorDataset(torch.cat([x, x if faulty else x + 1]), torch.arange(320) // 160)
    fit(DataLoader(data, 32, shuffle=True), model=nn.Linear(20, 2))  # fault


@twins(rules.equal_inputs_have_different_labels, says="only 10 different inputs")
def test_inputs_are_looked_up_by_the_wrong_index(faulty):
    x, y = blobs()
    fit(shuffled(x[torch.arange(320) % 10] if faulty else x, y))


@healthy(rules.equal_inputs_have_different_labels)
def test_a_table_with_few_distinct_rows_and_a_weak_signal():
    torch.manual_seed(0)
    x = torch.randint(2, (640, 4)).float()
    fit(shuffled(x, (torch.rand(640) < 0.1 + 0.2 * x[:, 0]).long()), model=nn.Linear(4, 2))


@healthy(rules.equal_inputs_have_different_labels)
def test_several_noisy_votes_for_each_input():
    x, y = blobs(120)
    votes = torch.where(torch.rand(360) < 0.7, y.repeat(3), torch.randint(4, (360,)))
    fit(shuffled(x.repeat(3, 1), votes))


@healthy(rules.equal_inputs_have_different_labels)
def test_sampling_with_replacement():
    fit(DataLoader(TensorDataset(*blobs(80)), 32, sampler=WeightedRandomSampler(torch.ones(80), 320)))


@healthy(rules.equal_inputs_have_different_labels)
def test_one_input_with_two_questions():
    x, y = blobs(160, classes=2)
    question = torch.arange(320) // 160
    data = shuffled(x.repeat(2, 1), question, y.repeat(2) ^ question)
    fit(data, prepare_batch=lambda batch, **_: (batch[0] * (1 - 2 * batch[1][:, None]), batch[2]))


@twins(rules.labels_change_between_epochs, subject="batch.1")
def test_only_the_inputs_are_shuffled_in_each_epoch(faulty):
    def shuffle():
        order = torch.randperm(320)
        x.copy_(x[order])
        y.copy_(y if faulty else y[order])

    x, y = blobs()
    trainer, _ = engines()
    trainer.add_event_handler(Events.EPOCH_STARTED, shuffle)
    trainer.run(ordered(x, y), 3)
