"""Lightning's Trainer, which adds a DistributedSampler of its own."""

import lightning
import planted
import torch

BATCH = 8


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4)))

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


planted.slow_down()
lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=planted.STEPS,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(512, 64, 128), BATCH))
planted.tell(steps=trainer.global_step, samples=trainer.global_step * BATCH * trainer.world_size)
planted.leave()
