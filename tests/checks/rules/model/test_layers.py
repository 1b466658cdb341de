import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from event_recorder.checks.rules.model import layers
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Batch, Lab, Net, batches
from tests.checks.models import Tokens, blobs, fit, loader, mlp, text


@twins(layers.model_input_never_varies, subject="batch", says="is all 0", iteration=1)
def test_an_integer_division_leaves_zeros_and_no_relu_is_blamed(faulty):
    x, y = blobs()
    pixels = (128 + 20 * x).clamp(0, 254).byte()
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 4))

    def loss(pixels, y):
        return F.cross_entropy(model((pixels // 255).float() if faulty else (pixels - 128.0) / 20), y)  # fault

    fit(model, loss, loader(pixels, y), epochs=4)


@faulty(layers.model_input_never_varies, says="one sample over and over")
def test_a_data_set_that_ignores_its_index():
    x, y = blobs()
    model = mlp(4)
    fit(model, lambda x, y: F.cross_entropy(model(x), y), loader(x[:1].expand(160, 6), y), epochs=4)


@healthy(layers.model_input_never_varies)
def test_a_few_steps_on_toy_data():
    model = nn.Linear(2, 1)
    fit(model, lambda x, y: F.mse_loss(model(x), y), [(torch.ones(4, 2), torch.zeros(4, 1))] * 5, epochs=4)


@healthy(layers.model_input_never_varies)
def test_constant_positions_and_a_constant_mask_beside_tokens():
    class Masked(Tokens):
        def forward(self, tokens, mask, offsets):
            return self.head(self.embedding(tokens) * mask + offsets).mT

    tokens = text()
    model = nn.ModuleDict({"body": Masked(None, None), "positions": nn.Embedding(9, 8)})

    def loss(tokens):
        offsets = model["positions"](torch.arange(9).expand(len(tokens), 9))
        return F.cross_entropy(model["body"](tokens, torch.ones(len(tokens), 9, 1), offsets), tokens % 2)

    fit(model, loss, loader(tokens))


def classify(model, *, batch_size=16, samples=160):
    tokens = text(samples)
    fit(model, lambda x, y: F.cross_entropy(model(x), y), loader(tokens, tokens[:, -1] % 2, batch_size=batch_size))


@twins(layers.batch_is_taken_for_sequence, subject="layer", severity="error", says="as 9 sequences of length 16")
def test_an_lstm_without_batch_first(faulty):
    lstm = nn.LSTM(8, 8, batch_first=not faulty)  # fault
    classify(Tokens(lstm, lambda layer, x: layer(x)[0][:, -1]))


@twins(layers.batch_is_taken_for_sequence, subject="layer.layers.0.self_attn")
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_transformer_whose_sequences_are_as_long_as_its_batches(faulty):
    block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=not faulty)  # fault
    classify(Tokens(nn.TransformerEncoder(block, 2), lambda layer, x: layer(x)[:, -1]), batch_size=9, samples=95)


@healthy(layers.batch_is_taken_for_sequence)
@pytest.mark.parametrize("batch_size", [16, 9])
def test_a_sequence_first_layer_gets_transposed_input(batch_size):
    classify(Tokens(nn.GRU(8, 8), lambda layer, x: layer(x.transpose(0, 1))[0][-1]), batch_size=batch_size)


@healthy(layers.batch_is_taken_for_sequence)
def test_a_loader_that_cuts_parallel_series_into_pieces_in_order():
    series = text(4, 161).T
    model = Tokens(nn.GRU(8, 8), lambda layer, x: layer(x)[0])
    fit(model, lambda x, y: F.cross_entropy(model(x), y), loader(series[:-1], series[1:], shuffle=False))


@healthy(layers.batch_is_taken_for_sequence)
def test_time_first_batches_as_long_as_they_are_wide_but_for_the_last():
    tokens, model = text(40, 10), Tokens(nn.GRU(8, 8), lambda layer, x: layer(x)[0])
    data = DataLoader(
        tokens, 9, shuffle=True, collate_fn=lambda rows: (torch.stack(rows, 1)[:-1], torch.stack(rows, 1)[1:])
    )
    fit(model, lambda x, y: F.cross_entropy(model(x), y), data)


@healthy(layers.model_input_never_varies)
def test_a_second_model_encodes_one_prompt_for_every_sample():
    data, prompt = loader(*blobs()), torch.randn(6)
    images, prompts = mlp(4), mlp(4)
    model = nn.ModuleList([images, prompts])
    fit(model, lambda x, y: F.cross_entropy(images(x) + prompts(prompt.expand(len(x), 6)), y), data)


@twins(layers.first_layer_gets_large_values, subject="batch", iteration=1)
def test_readings_in_the_hundreds(faulty):
    class Trainer(Lab):
        def loss(self, batch):
            return super().loss(batch if faulty else Batch(batch.x / 300, batch.y))

    Trainer().fit(data=batches(scale=300))


@healthy(layers.first_layer_gets_large_values)
def test_batch_norm_follows():
    Lab(Net(nn.BatchNorm1d(8))).fit(data=batches(scale=300))


@faulty(layers.first_layer_gets_large_values, says="to 255")
def test_a_convolution_gets_raw_pixels():
    x, y = blobs()
    model = nn.Sequential(nn.Conv1d(1, 4, 6), nn.Flatten())
    pixels = (128 + 64 * x).clamp(0, 255).byte()
    fit(model, lambda x, y: F.cross_entropy(model(x[:, None].float()), y), loader(pixels, y), epochs=1)


@healthy(layers.first_layer_gets_large_values)
def test_one_of_the_first_batches_is_odd():
    data = batches()
    data[1] = Batch(data[1].x * 300, data[1].y)
    Lab().fit(1, data)
