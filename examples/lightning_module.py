"""Lightning: torch-otel run -- python lightning_module.py"""

import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


loader = torch.utils.data.DataLoader(torch.randn(320, 64), batch_size=32)
lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False).fit(Module(), loader)
