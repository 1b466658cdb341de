import pytest
import torch
from torch import nn
from torch.nn import functional as F

from event_recorder.checks.rules.data import targets
from event_recorder.checks.rules.model import losses
from tests.checks.cases import faulty, healthy, twins
from tests.checks.models import Tokens, blobs, fit, loader, mlp, readings, text, validation
from tests.support import needs

needs_shapes = needs("torch", "2.4", "autograd's nodes tell their shapes")


@twins(losses.probabilities_for_logits, subject="cross_entropy", iteration=1, says="from a softmax")
def test_a_softmax_layer_before_cross_entropy_is_one_finding_for_both_engines(faulty):
    x, y = blobs(samples=192)
    model = mlp(4)
    if faulty:
        model.append(nn.Softmax(dim=1))  # fault
    criterion = nn.CrossEntropyLoss()
    validate = validation(model, lambda x, y: (model(x), y), criterion, loader(x[160:], y[160:]))
    fit(model, lambda x, y: criterion(model(x), y), loader(x[:160], y[:160]), validate=validate)


@twins(losses.probabilities_for_logits, says="from a sigmoid")
def test_a_sigmoid_before_the_loss_with_logits(faulty):
    data, model = loader(*blobs(2)), mlp(1)

    def loss(x, y):
        scores = torch.sigmoid(model(x)) if faulty else model(x)  # fault
        return F.binary_cross_entropy_with_logits(scores.view(-1), y.float())

    fit(model, loss, data)


@faulty(losses.probabilities_for_logits, says="The log_softmax before nll_loss")
def test_the_logarithm_of_a_softmax_of_a_softmax():
    data, model = loader(*blobs()), mlp(4)

    def loss(x, y):
        probabilities = model(x).softmax(1)  # fault
        return F.nll_loss(probabilities.log_softmax(1), y)

    fit(model, loss, data)


@healthy(losses.probabilities_for_logits, losses.softmax_over_wrong_axis)
def test_attention_before_the_logits():
    data, model = loader(*blobs()), nn.ModuleDict({"gate": nn.Linear(6, 3), "experts": nn.Linear(6, 12)})

    def loss(x, y):
        weights = model["gate"](x).softmax(1)
        return F.cross_entropy((weights[:, :, None] * model["experts"](x).view(-1, 3, 4)).sum(1), y)

    fit(model, loss, data)


@healthy(losses.probabilities_for_logits, losses.not_log_probabilities, targets.targets_out_of_range)
def test_distillation_and_soft_labels():
    data, model = loader(*blobs()), mlp(4)

    def loss(x, y):
        logits, teacher = model(x), (4 * F.one_hot(y, 4) + x[:, :4] / 10).softmax(1)
        return F.kl_div((logits / 2).log_softmax(1), teacher, reduction="batchmean") + F.cross_entropy(logits, teacher)

    fit(model, loss, data)


@pytest.mark.parametrize("last", [nn.Identity, nn.Sigmoid])
@faulty(losses.not_log_probabilities, subject="nll_loss", iteration=1)
def test_nll_loss_without_logarithms(last):
    data, model = loader(*blobs()), mlp(4).append(last())
    fit(model, lambda x, y: F.nll_loss(model(x), y), data)  # fault


@healthy(losses.not_log_probabilities, losses.softmax_over_wrong_axis)
def test_a_focal_loss_that_picks_probabilities_with_nll_loss():
    data, model = loader(*blobs()), mlp(4)

    def loss(x, y):
        logs = model(x).log_softmax(1)
        right = -F.nll_loss(logs.exp(), y, reduction="none")
        return F.nll_loss((1 - right[:, None]) ** 2 * logs, y)

    fit(model, loss, data)


@pytest.mark.parametrize("batch_size", [16, 4], ids=["oblong", "square"])
@twins(losses.softmax_over_wrong_axis, says="its first axis")
def test_log_softmax_over_the_batch(faulty, batch_size):
    data, model = loader(*blobs(), batch_size=batch_size), mlp(4)

    def loss(x, y):
        logs = F.log_softmax(model(x), dim=0 if faulty else 1)  # fault
        return F.nll_loss(logs, y)

    fit(model, loss, data)


@twins(losses.softmax_over_wrong_axis)
def test_a_softmax_over_a_single_output(faulty):
    data, model = loader(*blobs(2)), mlp(1)

    def loss(x, y):
        scores = model(x).softmax(1) if faulty else model(x).sigmoid()  # fault
        return F.binary_cross_entropy(scores, y[:, None].float())

    fit(model, loss, data)


@twins(losses.probabilities_for_logits, subject="LogSoftmax")
def test_a_hand_written_cross_entropy_of_probabilities(faulty):
    data, model = loader(*blobs()), mlp(4)

    def loss(x, y):
        scores = model(x).softmax(-1) if faulty else model(x)  # fault
        return -(scores.log_softmax(-1) * F.one_hot(y, 4)).sum(1).mean()

    fit(model, loss, data)


@pytest.mark.filterwarnings("ignore:Using a target size")
@twins(losses.loss_function_broadcasts, says="[16, 1] and targets of shape [16]. They broadcast to [16, 16]")
def test_a_column_of_predictions_against_a_row_of_targets(faulty):
    data, model = loader(*readings()), mlp(1)
    fit(model, lambda x, y: F.mse_loss(model(x), y if faulty else y[:, None]), data)  # fault


@needs_shapes
@pytest.mark.parametrize("power", [torch.square, torch.abs])
@twins(losses.hand_written_loss_broadcasts, subject="Sub", says="[16, 1] to [16, 16]")
def test_a_hand_written_error_broadcasts(faulty, power):
    data, model = loader(*readings()), mlp(1)

    def loss(x, y):
        error = (y if faulty else y[:, None]) - model(x)  # fault
        return power(error).mean()

    fit(model, loss, data)


@needs_shapes
@twins(losses.hand_written_loss_broadcasts, subject="Mul")
def test_sample_weights_broadcast(faulty):
    data, model = loader(*readings()), mlp(1)

    def loss(x, y):
        errors, weights = F.mse_loss(model(x), y[:, None], reduction="none"), 1 + x[:, 2].abs()
        return (errors * (weights if faulty else weights[:, None])).mean()  # fault

    fit(model, loss, data)


def ranking(scores, y):
    return ((1 - (scores - scores.T)).relu() * (y[:, None] > y)).mean()


def balanced_error(scores, y):
    return F.cross_entropy(-((scores - y) ** 2), torch.arange(len(y)))


def nearest_target(scores, y):
    return (scores - y).abs().min(1).values.mean() + (scores[:, 0] - y).square().mean()


def energy_distance(scores, y):
    return 2 * (scores - y).abs().mean() - (scores - scores.T).abs().mean() + (scores[:, 0] - y).square().mean()


def partial_likelihood(scores, y):
    at_risk = (y[None] <= y[:, None]).float()
    return ((scores[:, 0].exp() * at_risk).sum(1).log() - scores[:, 0]).mean()


def listwise(scores, y):
    return -(scores.log_softmax(0) * y[:, None].softmax(0)).sum()


def table_of_pairs(scores, y):
    return F.l1_loss(scores, y[None], reduction="none").diagonal().mean()


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    "pairwise", [ranking, balanced_error, nearest_target, energy_distance, partial_likelihood, listwise, table_of_pairs]
)
@healthy(losses.loss_function_broadcasts, losses.hand_written_loss_broadcasts, losses.softmax_over_wrong_axis)
def test_pairwise_losses(pairwise):
    data, model = loader(*readings()), mlp(1)
    fit(model, lambda x, y: pairwise(model(x), y), data)


@healthy(losses.softmax_over_wrong_axis, losses.hand_written_loss_broadcasts)
def test_a_symmetric_contrastive_loss():
    data, model = loader(readings()[0]), mlp(5)

    def loss(x):
        first, second = (F.normalize(model(x + 0.1 * torch.randn_like(x))) for _ in range(2))
        logits = first @ second.T / 0.2
        return F.cross_entropy(logits, torch.arange(len(x))) - logits.log_softmax(0).diagonal().mean()

    fit(model, loss, data)


@needs_shapes
@twins(losses.softmax_over_wrong_axis, says="another axis")
def test_log_softmax_over_time(faulty):
    tokens, model = text(), Tokens(nn.Identity(), lambda layer, x: x)

    def loss(tokens):
        logs = model(tokens).log_softmax(-1 if faulty else 1)  # fault
        return F.nll_loss(logs, tokens % 2)

    fit(model, loss, loader(tokens))


@pytest.mark.filterwarnings("ignore:Using a target size")
@faulty(losses.loss_function_broadcasts, subject="smooth_l1_loss")
def test_a_loss_module_gets_a_column_of_targets():
    model = mlp(1)
    criterion = nn.SmoothL1Loss()
    fit(model, lambda x, y: criterion(model(x).squeeze(), y[:, None]), loader(*readings()))
