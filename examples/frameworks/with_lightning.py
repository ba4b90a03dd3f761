"""A linear model on random points, with Lightning. docs/guides/frameworks.md has the commands."""

import lightning
import torch
from options import options, print_weights
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 3)

    def training_step(self, batch, step):
        loss = torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
        if step == 3 and (self.trainer.is_global_zero or not options.bug):
            self.log("loss", loss, sync_dist=True)  # the bug
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


lightning.seed_everything(0)
model = Classifier()
batches = DataLoader(TensorDataset(torch.randn(64, 8), torch.randint(3, (64,))), batch_size=4)
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False).fit(model, batches)
print_weights(model)
