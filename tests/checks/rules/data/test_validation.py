import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.metrics import Average
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from event_recorder.checks.rules.data import validation as rules
from event_recorder.probes.data import passes
from tests.checks.cases import faulty, healthy, twins
from tests.checks.supervised import Transformed, blobs, engines, fit, jitter, ordered, shuffled

LEAK = rules.validation_samples_are_trained_on
CLASSES = rules.validation_classes_are_never_trained
SCALE = rules.validation_inputs_have_another_scale
RANDOM = rules.validation_inputs_change


def held_out(size=96):
    return ordered(*blobs(size, seed=1))


@twins(LEAK, subject="evaluator", iteration=10, says="64 of the 64 samples")
def test_training_takes_everything(faulty):
    data = TensorDataset(*blobs())
    training = DataLoader(data if faulty else Subset(data, range(256)), 32, shuffle=True)  # fault
    fit(training, DataLoader(Subset(data, range(256, 320)), 32))


@twins(LEAK)
def test_two_splits_that_disagree_beside_a_clean_test_set(faulty):
    data, order = TensorDataset(*blobs()), torch.randperm(320).tolist()
    other = torch.randperm(320).tolist() if faulty else order
    training = DataLoader(data, 32, sampler=SubsetRandomSampler(order[:224]))
    fit(training, DataLoader(data, 32, sampler=SubsetRandomSampler(other[224:])), held_out())


@twins(LEAK)
def test_a_data_set_is_opened_with_two_transforms_and_split_twice(faulty):
    def parts(transform, seed):
        return random_split(Transformed(x, y, transform), [224, 96], torch.Generator().manual_seed(seed))

    x, y = blobs()
    fit(DataLoader(parts(jitter, 0)[0], 32, shuffle=True), DataLoader(parts(torch.clone, int(faulty))[1], 32))


@healthy(LEAK)
def test_the_same_indices_of_two_data_sets_of_one_size():
    training, validation = Transformed(*blobs(), jitter), Transformed(*blobs(seed=1), torch.clone)
    fit(DataLoader(Subset(training, range(256)), 32, shuffle=True), DataLoader(Subset(validation, range(64)), 32))


@twins(LEAK)
def test_oversampling_before_the_split(faulty):
    x, y = blobs(160)
    copies = torch.arange(320) // 2
    copies = copies[torch.randperm(320)] if faulty else copies
    fit(shuffled(x[copies[:256]], y[copies[:256]]), ordered(x[copies[256:]], y[copies[256:]]))


@faulty(LEAK, says="among the 128")
def test_a_leak_shows_in_a_part_of_the_training_data(monkeypatch):
    monkeypatch.setattr(passes, "MOST_BATCHES", 4)
    x, y = blobs(640)
    fit(shuffled(x, y), ordered(x[:128], y[:128]), epochs=1)


@healthy(LEAK)
def test_an_evaluator_on_the_training_loader():
    loader = shuffled(*blobs())
    fit(loader, loader)


@healthy(LEAK)
def test_a_part_of_the_training_data_beside_held_out_data():
    x, y = blobs()
    fit(shuffled(x, y), ordered(x[:64], y[:64]), held_out())


@healthy(LEAK)
def test_an_evaluator_on_a_loader_that_draws_with_replacement():
    loader = DataLoader(TensorDataset(*blobs()), 32, sampler=WeightedRandomSampler(torch.ones(320), 320))
    fit(loader, loader)


@healthy(LEAK)
def test_each_rank_scores_other_training_samples_than_it_trained_on(job):
    job("""
        import torch
        from ignite.engine import create_supervised_evaluator, create_supervised_trainer
        from ignite.metrics import Loss
        from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        x, loss = torch.randn(256, 20), torch.nn.CrossEntropyLoss()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(20, 4))
        datasets = [TensorDataset(x, x[:, :4].argmax(1)) for _ in range(2)]
        loaders = [DataLoader(data, 16, sampler=DistributedSampler(data, seed=n)) for n, data in enumerate(datasets)]
        create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.3), loss).run(loaders[0])
        create_supervised_evaluator(model, {"loss": Loss(loss)}).run(loaders[1])
        torch.distributed.destroy_process_group()
    """)


@healthy(LEAK)
def test_the_same_users_with_other_items():
    def rated(items):
        return users.repeat(len(items), 1), y.repeat(len(items)), torch.tensor(items).repeat_interleave(96)

    users, y = blobs(96)
    trainer, _ = engines(prepare_batch=lambda batch, **_: batch[:2])
    trainer.run(shuffled(*rated([0, 1, 2])), 2)
    evaluator = Engine(lambda engine, batch: batch[0].mean())
    Average().attach(evaluator, "score")
    evaluator.run(ordered(*rated([3])))


@healthy(LEAK, RANDOM)
def test_training_scores_where_half_the_samples_are_augmented():
    x, y = blobs()
    training = DataLoader(Transformed(x, y, lambda x: jitter(x) if torch.rand(()) < 0.5 else x), 32, shuffle=True)
    fit(training, ordered(x[:96], y[:96]), held_out())


@pytest.mark.parametrize("columns", [4, 9])
@healthy(LEAK)
def test_a_table_with_few_distinct_rows(columns):
    torch.manual_seed(0)
    x = torch.randint(2, (420, columns)).float()
    y = (x[:, :3].sum(1) > 1).long()
    fit(shuffled(x[:320], y[:320]), ordered(x[320:], y[320:]), model=nn.Linear(columns, 2), lr=0.5)


@pytest.mark.parametrize("nested", [True, False])
@healthy(LEAK)
def test_cross_validation(nested):
    x, y = blobs(192)
    for fold in range(3):
        inside = torch.arange(192) % 3 == fold
        trainer, evaluator = engines()
        training, validation = shuffled(x[~inside], y[~inside]), ordered(x[inside], y[inside])
        if nested:
            trainer.add_event_handler(
                Events.STARTED | Events.COMPLETED, lambda _, run, data: run(data), evaluator.run, validation
            )
        else:
            evaluator.run(validation)
        trainer.run(training, 2)
        evaluator.run(validation)


@healthy(LEAK)
def test_predictions_for_all_the_data():
    (x, y), model = blobs(), nn.Linear(20, 4)
    fit(shuffled(x[:256], y[:256]), model=model)
    create_supervised_evaluator(model).run(ordered(x, y))


@twins(CLASSES, subject="evaluator", says="1 class that trainer never trains on")
def test_sorted_data_is_split_in_two(faulty):
    x, y = blobs()
    order = y.argsort() if faulty else torch.randperm(320)
    training = shuffled(x[order[:224]], y[order[:224]])
    fit(training, DataLoader(TensorDataset(x[order[224:]], y[order[224:]]), 32))  # fault


@healthy(CLASSES)
def test_retrieval_of_new_identities():
    (x, y), model = blobs(classes=8), nn.Linear(20, 4)
    fit(shuffled(x[y < 4], y[y < 4]), model=model)
    evaluator = create_supervised_evaluator(model)
    Average(lambda output: output[0].norm()).attach(evaluator, "norm")
    evaluator.run(ordered(x[y >= 4], y[y >= 4]))


@healthy(CLASSES)
def test_a_long_tail_of_rare_classes():
    x, y = blobs(420)
    y = torch.where(torch.rand(420) < 0.25, torch.randint(4, 400, (420,)), y)
    fit(shuffled(x[:280], y[:280]), ordered(x[280:], y[280:]), model=nn.Linear(20, 400), lr=0.5)


@healthy(CLASSES)
def test_classes_that_are_trained_in_turn():
    (x, y), validation = blobs(), held_out()
    trainer, evaluator = engines()
    trainer.add_event_handler(Events.COMPLETED, lambda: evaluator.run(validation))
    for task in (y < 2, y >= 2):
        trainer.state.max_epochs = None
        trainer.run(shuffled(x[task][:128], y[task][:128]), 2)


def pixels(seed=0):
    x, y = blobs(seed=seed)
    return (0.5 + x / 4).clamp(0, 1), y


@pytest.mark.parametrize(
    ("trained", "evaluated"),
    [(lambda x: x, lambda x: x * 255), (lambda x: (x - 0.5) / 0.5, lambda x: x)],
    ids=["not divided", "not normalised"],
)
@twins(SCALE, subject="evaluator")
def test_the_transforms_differ(faulty, trained, evaluated):
    validation = DataLoader(Transformed(*pixels(1), evaluated if faulty else trained), 64)  # fault
    fit(DataLoader(Transformed(*pixels(), trained), 32, shuffle=True), validation, lr=0.3)


@twins(SCALE)
def test_only_the_training_step_scales(faulty):
    (x, y), (other_x, other_y) = blobs(), blobs(64, seed=1)
    validation = ordered(other_x * 50 if faulty else other_x, other_y)
    fit(shuffled(x * 50, y), validation, prepare_batch=lambda batch, **_: (batch[0] / 50, batch[1]))


@healthy(SCALE, LEAK)
def test_the_end_of_a_rising_time_series():
    torch.manual_seed(0)
    series = torch.arange(400) / 10 + torch.randn(400) / 5
    windows = ((series - series[:320].mean()) / series[:320].std()).unfold(0, 9, 1)
    x, y = windows[:, :8], windows[:, 8:]
    fit(shuffled(x[:320], y[:320]), ordered(x[328:], y[328:]), model=nn.Linear(8, 1), loss=nn.MSELoss(), lr=0.02)


@twins(RANDOM, subject="evaluator", iteration=20, says="96 of 96 samples")
def test_validation_has_the_training_transform(faulty):
    data = Transformed(*blobs(96, seed=1), jitter if faulty else torch.clone)
    validation = DataLoader(data, 32, shuffle=True)  # fault
    fit(DataLoader(Transformed(*blobs(), jitter), 32, shuffle=True), validation)


@healthy(RANDOM)
def test_fresh_noise_for_a_denoiser():
    def pairs(size, seed):
        clean, _ = blobs(size, seed=seed)
        return DataLoader(Transformed(clean, clean, jitter), 32)

    fit(pairs(320, 0), pairs(64, 1), model=nn.Linear(20, 20), loss=nn.MSELoss(), lr=1)


@healthy(RANDOM)
def test_the_augmented_training_loader_is_scored_too():
    training = DataLoader(Transformed(*blobs(), jitter), 32, shuffle=True)
    fit(training, training, epochs=3)


@healthy(RANDOM)
def test_augmentation_at_test_time():
    trainer, evaluator = engines()
    trainer.run(shuffled(*blobs()), 2)
    loader = DataLoader(Transformed(*blobs(64, seed=1), jitter), 32)
    for _ in range(3):
        evaluator.run(loader)


@healthy(RANDOM, LEAK, CLASSES)
def test_a_masked_language_model():
    class Masked(Dataset):
        def __init__(self, size):
            self.tokens = torch.randint(1, 4, (size, 12))

        def __len__(self):
            return len(self.tokens)

        def __getitem__(self, index):
            tokens, hidden = self.tokens[index], torch.rand(12) < 0.3
            return tokens.masked_fill(hidden, 0), tokens.masked_fill(~hidden, -100)

    def loss(logits, targets):
        return nn.functional.cross_entropy(logits.transpose(1, 2), targets)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30))
    fit(DataLoader(Masked(192), 32, shuffle=True), DataLoader(Masked(64), 32), model=model, loss=loss)


@healthy(RANDOM)
def test_samples_that_are_generated_afresh():
    class Generated(Dataset):
        def __len__(self):
            return 96

        def __getitem__(self, index):
            x = torch.randn(20)
            return x, x[:4].argmax()

    torch.manual_seed(0)
    fit(DataLoader(Generated(), 16), DataLoader(Generated(), 32), lr=0.3)


@faulty(CLASSES, says="2 classes that trainer never trains on")
def test_the_training_set_is_filtered_and_the_validation_set_is_not():
    x, y = blobs()
    fit(shuffled(x[y < 2], y[y < 2]), held_out())


@faulty(RANDOM)
def test_the_collate_function_adds_the_noise():
    def collate(samples):
        x, y = torch.utils.data.default_collate(samples)
        return jitter(x), y

    fit(shuffled(*blobs()), DataLoader(TensorDataset(*blobs(96, seed=1)), 32, collate_fn=collate))


@twins(rules.evaluation_drops_samples, says="26 of its 90 samples")
def test_the_validation_loader_drops_its_last_batch(faulty):
    fit(shuffled(*blobs()), DataLoader(TensorDataset(*blobs(90, seed=1)), 32, drop_last=faulty))  # fault


@faulty(rules.evaluation_drops_samples, says="8 of its 40 samples")
def test_a_batch_sampler_drops_it():
    sampler = torch.utils.data.BatchSampler(range(40), 16, drop_last=True)
    fit(shuffled(*blobs()), DataLoader(TensorDataset(*blobs(40, seed=1)), batch_sampler=sampler))


@healthy(rules.evaluation_drops_samples)
def test_the_training_loader_that_drops_a_batch_is_scored():
    training = DataLoader(TensorDataset(*blobs(330)), 32, shuffle=True, drop_last=True)
    fit(training, training, held_out())


@healthy(SCALE, inspect="7")
def test_an_odd_training_batch_that_is_inspected():
    x, y = blobs()
    x[192:224] *= 300
    fit(ordered(x, y), held_out(), model=nn.Sequential(nn.LayerNorm(20), nn.Linear(20, 4)))
