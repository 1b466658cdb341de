"""A small network learns handwritten digits, and the loss spikes. Somewhere among the images is a bad one.

The images are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import torch
from ignite.engine import Events, create_supervised_trainer
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
images[1234] = 255 * (1 - images[1234])  # scanned as black on white, and never scaled
loader = DataLoader(TensorDataset(images, torch.tensor(digits.target)), batch_size=32, shuffle=True)

model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(576, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())


@trainer.on(Events.EPOCH_COMPLETED)
def log(engine):
    print(f"epoch {engine.state.epoch}: loss {engine.state.output:.3f}")


trainer.run(loader, max_epochs=5)
