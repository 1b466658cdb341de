import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from event_recorder.checks.rules.data import labels
from tests.checks import models
from tests.checks.cases import faulty, healthy, twins
from tests.checks.supervised import blobs, fit, ordered, shuffled
from tests.support import needs


def by_class(x, y):
    return x[y.argsort()], y.sort().values


@twins(labels.classes_come_one_after_another, iteration=1, says="4 classes and changes 3 times in 320 samples")
def test_a_folder_for_each_class(faulty):
    fit(DataLoader(TensorDataset(*by_class(*blobs())), 16, shuffle=not faulty))  # fault


@faulty(labels.classes_come_one_after_another)
def test_classes_smaller_than_a_batch():
    fit(ordered(*by_class(*blobs(classes=40))), model=nn.Linear(20, 40), lr=0.5)


@faulty(labels.classes_come_one_after_another)
def test_positives_then_negatives_with_a_loss_by_hand():
    x, y = by_class(*blobs(classes=2))
    fit(ordered(x.flip(0), y.flip(0)), loss=lambda logits, y: -logits.log_softmax(1).gather(1, y[:, None]).mean())


@healthy(labels.classes_come_one_after_another)
def test_rare_positives_that_lie_together():
    x, _ = blobs()
    y = (torch.arange(320) >= 310).float()[:, None]
    fit(ordered(x + y, y, size=16), model=nn.Linear(20, 1), loss=nn.BCEWithLogitsLoss())


@healthy(labels.classes_come_one_after_another)
def test_a_time_series_whose_states_recur():
    x, _ = blobs()
    state = torch.arange(320) // 40 % 2
    fit(ordered(x + state[:, None], state, size=8), model=nn.Linear(20, 2))


@healthy(labels.classes_come_one_after_another)
def test_a_forecast_of_a_rising_count():
    x, _ = blobs()
    count = (torch.arange(320) // 80).float()[:, None]
    fit(ordered(x + count / 3, count, size=16), model=nn.Linear(20, 1), loss=nn.MSELoss(), lr=0.01)


@healthy(labels.classes_come_one_after_another)
def test_batches_sorted_by_length():
    x, y = blobs()
    fit(ordered(x, y, torch.arange(320) // 80, size=16), prepare_batch=lambda batch, **_: batch[:2])


@twins(labels.equal_inputs_have_different_labels, subject="batch.1", says="only 160 different inputs")
def test_both_classes_read_one_file(faulty):
    x, _ = blobs(160)
    data = TensorDataset(torch.cat([x, x if faulty else x + 1]), torch.arange(320) // 160)
    fit(DataLoader(data, 32, shuffle=True), model=nn.Linear(20, 2))  # fault


@twins(labels.equal_inputs_have_different_labels, says="only 10 different inputs")
def test_inputs_are_looked_up_by_the_wrong_index(faulty):
    x, y = blobs()
    fit(shuffled(x[torch.arange(320) % 10] if faulty else x, y))


@healthy(labels.equal_inputs_have_different_labels)
def test_a_table_with_few_distinct_rows_and_a_weak_signal():
    torch.manual_seed(0)
    x = torch.randint(2, (640, 4)).float()
    fit(shuffled(x, (torch.rand(640) < 0.1 + 0.2 * x[:, 0]).long()), model=nn.Linear(4, 2))


@healthy(labels.equal_inputs_have_different_labels)
def test_several_noisy_votes_for_each_input():
    x, y = blobs(120)
    votes = torch.where(torch.rand(360) < 0.7, y.repeat(3), torch.randint(4, (360,)))
    fit(shuffled(x.repeat(3, 1), votes))


@healthy(labels.equal_inputs_have_different_labels)
def test_sampling_with_replacement():
    fit(DataLoader(TensorDataset(*blobs(80)), 32, sampler=WeightedRandomSampler(torch.ones(80), 320)))


@healthy(labels.equal_inputs_have_different_labels)
def test_one_input_with_two_questions():
    x, y = blobs(160, classes=2)
    question = torch.arange(320) // 160
    data = shuffled(x.repeat(2, 1), question, y.repeat(2) ^ question)
    fit(data, prepare_batch=lambda batch, **_: (batch[0] * (1 - 2 * batch[1][:, None]), batch[2]))


@twins(labels.labels_are_constant, subject="batch.1", says="are 0 in all 160 samples")
def test_no_positives_or_one_that_no_inspected_step_holds(faulty):
    x, y = models.blobs()
    model, y = models.mlp(1), torch.zeros(len(y))
    y[70] = not faulty
    data = models.loader(x, y, shuffle=False)
    models.fit(model, lambda x, y: F.binary_cross_entropy_with_logits(model(x)[:, 0], y), data)  # fault


@healthy(labels.labels_are_constant)
def test_the_positive_pair_always_comes_first():
    data, model = models.loader(models.readings()[0]), models.mlp(5)

    def loss(x):
        query, key = F.normalize(model(x)), F.normalize(model(x + 0.05 * torch.randn_like(x)))
        logits = torch.stack([(query * key.roll(shift, 0)).sum(1) for shift in range(3)], 1)
        return F.cross_entropy(logits / 0.1, torch.zeros(len(x), dtype=torch.long))

    models.fit(model, loss, data)


@needs("torch", "2.4", "autograd's nodes tell their shapes")
@faulty(labels.labels_are_constant, says="are 0 in all 320 samples")
def test_a_cast_in_the_data_set_flattens_the_classes():
    x, y = blobs()
    fit(shuffled(x, (y / 4).long()))


@healthy(labels.labels_are_constant)
def test_one_scorer_ranks_candidates_of_which_the_last_is_right():
    candidates = torch.randn(160, 3, 6, generator=torch.Generator().manual_seed(0))
    candidates[:, -1] += 1
    scorer = nn.Sequential(nn.Linear(6, 1), nn.Flatten())
    fit(shuffled(candidates, torch.full((160,), 2)), model=scorer)
