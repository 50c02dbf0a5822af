"""A real trainer, run for four steps and resumed for two: trainer_job.py hugging_face|lightning"""

import os
import sys

import torch
from scenarios import tell
from torch.utils.data import DataLoader

import torch_otel


def restart():
    """Count from 0 again, as a new process would, without the cost of starting one."""
    if "OTEL_PYTHON_TORCH_RUN_ID" in os.environ:
        torch_otel.uninstrument()
        torch_otel.instrument(run_id="resumed")


def hugging_face():
    import transformers

    def run(steps, checkpoint):
        transformers.set_seed(0)
        config = transformers.GPT2Config(
            vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1
        )
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (96, 8))]
        arguments = transformers.TrainingArguments(
            "checkpoints",
            max_steps=steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_steps=4,
            eval_strategy="steps",
            eval_steps=3,
            use_cpu=True,
            ddp_backend="gloo",
            report_to=[],
            disable_tqdm=True,
        )
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:32])
        return trainer.train(checkpoint).training_loss, trainer.state.global_step

    return run(4, None), restart() or run(6, "checkpoints/checkpoint-4")


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            loss = self.layer(batch).square().mean()
            self.loss = loss.item()
            return loss

        def validation_step(self, batch):
            self.layer(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(epochs, checkpoint):
        lightning.seed_everything(0)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        module, data = Module(), torch.randn(16, 4)
        trainer.fit(module, DataLoader(data, 2), DataLoader(data, 8), ckpt_path=checkpoint)
        trainer.save_checkpoint(f"after{epochs}.ckpt")
        return module.loss, trainer.global_step

    return run(2, None), restart() or run(3, "after2.ckpt")


if __name__ == "__main__":
    tell("runs", globals()[sys.argv[1]]())
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
