import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from event_recorder.checks.rules.data import targets
from tests.checks.cases import healthy, twins
from tests.checks.models import Tokens, blobs, fit, loader, mlp, readings, text, validation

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


@twins(targets.labels_are_constant, subject="batch.1", says="all 0 in all 20 batches")
def test_no_positives_or_one_that_no_inspected_step_holds(faulty):
    x, y = blobs()
    model, y = mlp(1), torch.zeros(len(y))
    y[70] = not faulty
    data = loader(x, y, shuffle=False)
    fit(model, lambda x, y: F.binary_cross_entropy_with_logits(model(x)[:, 0], y), data)  # fault


@twins(targets.step_makes_targets_constant)
def test_a_cast_flattens_the_labels(faulty):
    x, y = blobs(2)
    model, data = mlp(2), loader(x, 0.9 * y)
    fit(model, lambda x, y: F.cross_entropy(model(x), (y if faulty else y.round()).long()), data, lr=0.1)  # fault


@healthy(targets.step_makes_targets_constant, targets.labels_are_constant)
def test_the_positive_pair_always_comes_first():
    data, model = loader(readings()[0]), mlp(5)

    def loss(x):
        query, key = F.normalize(model(x)), F.normalize(model(x + 0.05 * torch.randn_like(x)))
        logits = torch.stack([(query * key.roll(shift, 0)).sum(1) for shift in range(3)], 1)
        return F.cross_entropy(logits / 0.1, torch.zeros(len(x), dtype=torch.long))

    fit(model, loss, data)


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


def validated(model, criterion, in_training, in_validation, *tensors):
    held_out = loader(*(tensor[128:] for tensor in tensors), shuffle=False)
    validate = validation(model, in_validation, criterion, held_out)
    data = loader(*(tensor[:128] for tensor in tensors))
    fit(model, lambda *batch: criterion(*in_training(*batch)), data, validate=validate, lr=0.05)


@twins(targets.validation_loss_pairs_other_things, says="its targets are batch.1, and training's are batch.0")
def test_an_autoencoder_is_validated_against_other_targets(faulty):
    x, _ = readings()
    model = mlp(6)
    validated(model, F.mse_loss, lambda x, y: (model(x), x), lambda x, y: (model(x), y if faulty else x), x, -x)


@twins(targets.validation_loss_pairs_other_things, says="in the place of the predictions")
def test_validation_swaps_predictions_and_targets(faulty):
    x, y = blobs(2)
    model = mlp(1).append(nn.Sigmoid())

    def in_validation(x, y):
        return (y, model(x)) if faulty else (model(x), y)

    validated(model, F.binary_cross_entropy, lambda x, y: (model(x), y), in_validation, x, y[:, None].float())


@twins(targets.validation_loss_pairs_other_things, says="its targets are the input itself")
def test_validation_leaves_out_the_shift(faulty):
    tokens, model = text(), Tokens(nn.Identity(), lambda layer, x: x)

    def shifted(tokens):
        return model(tokens)[..., :-1], tokens[:, 1:]

    validated(model, F.cross_entropy, shifted, (lambda x: (model(x), x)) if faulty else shifted, tokens)


@twins(targets.validation_loss_has_other_scale, says="in training")
def test_validation_targets_are_in_real_units(faulty):
    x, y = readings()
    model = mlp(1)

    def in_validation(x, y):
        return model(x)[:, 0] * (1 if faulty else 100), y

    validated(model, F.mse_loss, lambda x, y: (model(x)[:, 0], y / 100), in_validation, x, 100 * y)


@twins(targets.validation_loss_has_other_scale, says="as after a sigmoid")
def test_validation_gives_probabilities_to_the_loss_with_logits(faulty):
    x, y = blobs(2)
    model = mlp(1)

    def in_validation(x, y):
        return model(x).sigmoid() if faulty else model(x), y

    criterion = F.binary_cross_entropy_with_logits
    validated(model, criterion, lambda x, y: (model(x), y), in_validation, x, y[:, None].float())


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


@twins(targets.overlap_loss_gets_large_masks, subject="batch.1", says="reach 255")
def test_masks_are_read_from_images_for_a_dice_loss(faulty):
    x = torch.randn(160, 6, generator=torch.Generator().manual_seed(0))
    model = mlp(6)

    def dice(x, mask):
        probabilities = model(x).sigmoid()
        overlap = (probabilities * mask).sum()  # fault
        return 1 - 2 * overlap / (probabilities.sum() + mask.sum())

    fit(model, dice, loader(x, (x > 0) * (255.0 if faulty else 1.0)))
