"""A linear model on random points, with Accelerate. docs/guides/frameworks.md has the commands."""

import torch
from accelerate import Accelerator
from options import options, print_weights
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = torch.nn.Linear(8, 3)
batches = DataLoader(TensorDataset(torch.randn(64, 8), torch.randint(3, (64,))), batch_size=4)
model, optimizer, batches = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01), batches)

for step, (points, labels) in enumerate(batches):
    optimizer.zero_grad()
    accelerator.backward(loss := torch.nn.functional.cross_entropy(model(points), labels))
    optimizer.step()
    if step == 3 and (accelerator.is_main_process or not options.bug):
        accelerator.print("loss", accelerator.gather(loss.detach()).mean().item())  # the bug
print_weights(model)
accelerator.end_training()
