import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from event_recorder.checks.rules.data import targets
from tests.checks.cases import faulty, healthy, twins
from tests.checks.models import Tokens, blobs, fit, loader, mlp, text

CAUSAL = torch.full((8, 8), -torch.inf).triu(1)


@twins(targets.targets_out_of_range, subject="batch.1", says="from 0 to 1, but gets values from 0 to 255")
def test_a_mask_of_0_and_255(faulty):
    x, y = blobs(2)
    model = mlp(1)
    data = loader(x, y * (255.0 if faulty else 1.0))
    fit(model, lambda x, y: F.binary_cross_entropy_with_logits(model(x)[:, 0], y), data)  # fault


@twins(targets.targets_out_of_range, iteration=7, says="from 0 to 3, but gets values from 0 to 4")
def test_one_label_past_the_last_class_in_a_step_that_is_not_inspected(faulty):
    x, y = blobs()
    model = mlp(4)
    y[100] = 4 if faulty else 3
    with pytest.raises(IndexError) if faulty else contextlib.nullcontext():
        fit(model, lambda x, y: F.cross_entropy(model(x), y), loader(x, y, shuffle=False))  # fault


@healthy(targets.targets_out_of_range)
def test_unknown_labels_that_are_masked_afterwards():
    x, y = blobs(2)
    model = mlp(1)
    y[::5] = -1

    def loss(x, y):
        return F.binary_cross_entropy_with_logits(model(x)[:, 0], y, reduction="none")[y >= 0].mean()

    fit(model, loss, loader(x, y.float()))


@twins(targets.targets_are_not_signs)
def test_0_and_1_for_a_margin_loss(faulty):
    data, model = loader(*blobs(2)), mlp(1)
    fit(model, lambda x, y: F.soft_margin_loss(model(x)[:, 0], 1.0 * y if faulty else 2.0 * y - 1), data)  # fault


@twins(targets.all_targets_ignored, effects=["non-finite"], iteration=1)
def test_all_targets_or_most_are_padding(faulty):
    tokens = text()
    model = Tokens(nn.Identity(), lambda layer, x: x)
    labels = tokens % 2
    labels[:, 0 if faulty else 1 :] = -100
    fit(model, lambda x, y: F.cross_entropy(model(x), y), loader(tokens, labels))  # fault


def predict_next(model, shift=1):
    tokens = text()
    data = loader(tokens[:, :-1], tokens[:, shift : 8 + shift])
    fit(model, lambda x, y: F.cross_entropy(model(x), y), data)


def encoder(dropout=0.0):
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)


@pytest.mark.parametrize("dropout", [0.0, 0.1], ids=["fused", "with-dropout"])
@twins(targets.next_position_is_visible, subject="layer.self_attn", says="no causal mask")
def test_a_transformer_without_its_mask(faulty, dropout):
    predict_next(Tokens(encoder(dropout), lambda layer, x: layer(x, None if faulty else CAUSAL)))  # fault


@twins(targets.next_position_is_visible)
def test_hand_written_attention_that_adds_a_mask_of_ones(faulty):
    def attend(layer, x):
        weights = (layer(x) @ x.mT + (torch.ones(8, 8).tril() if faulty else CAUSAL)).softmax(-1)  # fault
        return x + weights @ x

    predict_next(Tokens(nn.Linear(8, 8), attend))


@twins(targets.next_position_is_visible, says="is bidirectional")
def test_a_bidirectional_language_model(faulty):
    layer = nn.GRU(8, 4 if faulty else 8, batch_first=True, bidirectional=faulty)  # fault
    predict_next(Tokens(layer, lambda layer, x: layer(x)[0]))


@twins(targets.targets_are_not_shifted)
def test_targets_that_are_the_input(faulty):
    predict_next(Tokens(encoder(), lambda layer, x: layer(x, CAUSAL, is_causal=True)), shift=0 if faulty else 1)


@healthy(targets.next_position_is_visible, targets.targets_are_not_shifted)
def test_a_masked_language_model():
    model = Tokens(encoder(), lambda layer, x: layer(x))

    def loss(tokens):
        hidden = torch.rand(tokens.shape) < 0.15
        return F.cross_entropy(model(tokens.masked_fill(hidden, 0)), tokens)

    fit(model, loss, loader(text()))


@healthy(targets.next_position_is_visible, targets.targets_are_not_shifted)
def test_an_encoder_beside_a_causal_decoder_on_a_copying_task():
    tokens = text()
    parts = {"embedding": nn.Embedding(8, 8), "head": nn.Linear(8, 8)}
    model = nn.ModuleDict(parts | {"core": nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True)})

    def loss(tokens):
        source, so_far = model["embedding"](tokens[:, 1:]), model["embedding"](tokens[:, :-1])
        return F.cross_entropy(model["head"](model["core"](source, so_far, tgt_mask=CAUSAL)).mT, tokens[:, 1:])

    fit(model, loss, loader(tokens))


@twins(targets.label_is_a_feature, subject="batch.1")
def test_the_label_is_left_among_standardised_features(faulty):
    x, y = blobs()
    x[:, 3] = (y - 1.5) / 1.1 + (0 if faulty else 0.3 * torch.randn(len(y)))
    model = mlp(4)
    fit(model, lambda x, y: F.cross_entropy(model(x), y), loader(x, y))


@healthy(targets.next_position_is_visible)
def test_a_bidirectional_encoder_beside_a_decoder_of_cells():
    tokens = text(64, 6)
    parts = {"embedding": nn.Embedding(8, 8), "cell": nn.GRUCell(8, 8), "head": nn.Linear(8, 8)}
    model = nn.ModuleDict(parts | {"encoder": nn.GRU(8, 4, batch_first=True, bidirectional=True)})

    def loss(source, tokens):
        state, logits = model["encoder"](model["embedding"](source))[0].mean(1), []
        for embedded in model["embedding"](tokens[:, :-1]).unbind(1):
            state = model["cell"](embedded, state)
            logits.append(model["head"](state))
        return F.cross_entropy(torch.stack(logits, 2), tokens[:, 1:])

    fit(model, loss, loader(tokens.flip(1), tokens), epochs=1)


@twins(targets.targets_out_of_range, says="from -inf to 0")
def test_probabilities_as_a_log_target(faulty):
    data, model = loader(*blobs()), mlp(4)

    def loss(x, y):
        teacher = (3.0 * F.one_hot(y, 4)).softmax(1)
        return F.kl_div(model(x).log_softmax(1), teacher, reduction="batchmean", log_target=faulty)  # fault

    fit(model, loss, data)


@faulty(targets.targets_are_not_signs, says="cosine_embedding_loss")
def test_a_loss_module_gets_whether_two_samples_are_alike():
    model = mlp(3)
    criterion = nn.CosineEmbeddingLoss()
    fit(model, lambda x, y: criterion(model(x), model(x.roll(1, 0)), (y == y.roll(1)).long()), loader(*blobs(2)))


@faulty(targets.all_targets_ignored)
def test_the_ignored_index_is_what_a_cast_leaves():
    model = mlp(4)
    criterion = nn.CrossEntropyLoss(ignore_index=0, reduction="sum")
    fit(model, lambda x, y: criterion(model(x), (y / 4).long()), loader(*blobs()))


@faulty(targets.targets_are_not_shifted)
def test_a_recurrent_model_whose_head_is_part_of_the_loss():
    model = Tokens(nn.GRU(8, 8, batch_first=True), None)

    def loss(tokens):
        features = model.layer(model.embedding(tokens))[0].flatten(0, 1)
        if hasattr(F, "linear_cross_entropy"):
            return F.linear_cross_entropy(features, model.head.weight, tokens.flatten(), linear_bias=model.head.bias)
        return F.cross_entropy(model.head(features), tokens.flatten())

    fit(model, loss, loader(text()))


@faulty(targets.label_is_a_feature)
def test_the_target_of_a_regression_is_the_last_column():
    x, _ = blobs(2)
    model = mlp(1)
    fit(model, lambda table: F.mse_loss(model(table), table[:, -1:]), loader(x))
