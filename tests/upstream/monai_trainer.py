"""A MONAI SupervisedTrainer with validation. It prints its weights, and checks its recording if there is one."""

import os

import torch
from monai.data import DataLoader, Dataset, MetaTensor
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import LrScheduleHandler, MeanSquaredError, ValidationHandler, from_engine

torch.manual_seed(0)
samples = [{"image": MetaTensor(image), "label": image * 2} for image in torch.randn(16, 1, 8, 8)]
network = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3, padding=1), torch.nn.Tanh(), torch.nn.Conv2d(4, 1, 1))
optimizer = torch.optim.Adam(network.parameters(), 1e-2)
metrics = {"mse": MeanSquaredError(output_transform=from_engine(["pred", "label"]))}
evaluator = SupervisedEvaluator("cpu", DataLoader(Dataset(samples[:4]), batch_size=2), network, key_val_metric=metrics)
handlers = [
    ValidationHandler(1, evaluator),
    LrScheduleHandler(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), False),
]
loader = DataLoader(Dataset(samples), batch_size=4, shuffle=True)
trainer = SupervisedTrainer("cpu", 3, loader, network, optimizer, torch.nn.MSELoss(), train_handlers=handlers)
trainer.run()
print("weights", sum(parameter.double().sum().item() for parameter in network.parameters()))

if os.environ.get("IGNITE_DEV_DEBUG") == "1":
    import event_recorder as er
    from event_recorder.testing import backward, optimizer_step, step

    recording = er.load()
    recording.assert_count(step(engine="trainer"), 12)
    recording.assert_count(step(engine="evaluator"), 6)
    recording.assert_order("FORWARD_COMPLETED", backward(), optimizer_step(), "MODEL_COMPLETED", each="iteration")
    recording.assert_gradients_flow("0.weight", "2.bias")
    recording.assert_healthy()
