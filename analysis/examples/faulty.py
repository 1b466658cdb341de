"""A script with two faults, which exits with status 0 and no warning. Record it and run `event-recorder check`.

The images are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 8 - 1
train_loader = DataLoader(TensorDataset(images[:1440], labels[:1440]), batch_size=32, shuffle=True)
val_loader = DataLoader(TensorDataset(images[1440:], labels[1440:]), batch_size=128)

encoder, head = nn.Sequential(nn.Linear(64, 32), nn.Tanh()), nn.Linear(32, 10)
model = nn.Sequential(encoder, head)
optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-2)
trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())
evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})


@trainer.on(Events.EPOCH_COMPLETED)
def log_accuracy(engine):
    print(f"epoch {engine.state.epoch}: accuracy {evaluator.state.metrics.get('accuracy', 0):.3f}")


@trainer.on(Events.EPOCH_COMPLETED)
def validate():
    evaluator.run(val_loader)


trainer.run(train_loader, max_epochs=5)
