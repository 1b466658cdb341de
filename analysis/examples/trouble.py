"""A training that goes wrong in the way that you ask for. The guides under docs/ find out how, from its recording.

The images are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse
import threading
import time

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("trouble", nargs="?", choices=["nan", "crash", "hang", "slow"])
parser.add_argument("--lr", type=float, default=0.3)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
if args.trouble == "nan":
    images[417, 5] = torch.nan
if args.trouble == "crash":
    labels[1100] = 10
train_loader = DataLoader(TensorDataset(images[:1440], labels[:1440]), batch_size=16, shuffle=True)
val_loader = DataLoader(TensorDataset(images[1440:], labels[1440:]), batch_size=128)

model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), args.lr), nn.CrossEntropyLoss())
evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})


@trainer.on(Events.EPOCH_COMPLETED)
def validate():
    evaluator.run(val_loader)


@trainer.on(Events.ITERATION_COMPLETED)
def upload(engine):
    if args.trouble == "slow":
        time.sleep(0.01)
    if args.trouble == "hang" and engine.state.iteration == 200:
        print("uploading", flush=True)
        threading.Event().wait()


trainer.run(train_loader, max_epochs=3)
