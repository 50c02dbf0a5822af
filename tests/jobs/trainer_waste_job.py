"""A real trainer that evaluates and saves too often: trainer_waste_job.py hugging_face|lightning[:fixed] [STEPS]

Each rank tells its own stopwatch's wall time, and the seconds in evaluation and in checkpoints.
"""

import sys
import time
from collections import Counter

import torch
from scenarios import tell
from torch.utils.data import DataLoader

STEPS, EVERY, WORK_S, DISK_S = int((sys.argv[2:] or [30])[0]), 8, 0.04, 0.25
stopwatch, marks = Counter(), []
at_last_step = {}


def timed(part, function):
    def wrapper(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        stopwatch[part] += time.perf_counter() - start
        return result

    return wrapper


def hugging_face(fixed):
    import transformers

    class Model(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, labels):
            time.sleep(WORK_S)
            return super().forward(input_ids=input_ids, labels=labels)

        def save_pretrained(self, *args, **kwargs):
            time.sleep(DISK_S)
            super().save_pretrained(*args, **kwargs)

    class Marks(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            marks.append(time.perf_counter())

        def on_optimizer_step(self, *args, **kwargs):
            marks.append(time.perf_counter())
            at_last_step.update(stopwatch)

    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (4 * STEPS, 8))]
    strategy = "no" if fixed else "steps"
    arguments = transformers.TrainingArguments(
        "checkpoints",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        save_strategy=strategy,
        save_steps=EVERY,
        eval_strategy=strategy,
        eval_steps=EVERY,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        Model(config), arguments, train_dataset=data, eval_dataset=data[:40], callbacks=[Marks()]
    )
    trainer.evaluate = timed("evaluation", trainer.evaluate)
    trainer._save_checkpoint = timed("checkpoint", trainer._save_checkpoint)
    trainer.train()


def lightning(fixed):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            time.sleep(WORK_S)
            return self.layer(batch).square().mean()

        def validation_step(self, batch):
            time.sleep(WORK_S)

        def on_train_batch_start(self, *args):
            marks.append(time.perf_counter())

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            marks.append(time.perf_counter())
            at_last_step.update(stopwatch)

        def on_save_checkpoint(self, checkpoint):
            time.sleep(DISK_S)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    saver = lightning.pytorch.callbacks.ModelCheckpoint("checkpoints", every_n_train_steps=EVERY)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        val_check_interval=EVERY,
        limit_val_batches=0 if fixed else 1.0,
        num_sanity_val_steps=0,
        callbacks=[] if fixed else [saver],
        logger=False,
        enable_checkpointing=not fixed,
        enable_progress_bar=False,
    )
    loop = trainer.fit_loop.epoch_loop.val_loop
    loop.run = timed("evaluation", loop.run)
    trainer.save_checkpoint = timed("checkpoint", trainer.save_checkpoint)
    trainer.fit(Module(), DataLoader(torch.ones(4 * STEPS, 4), 2), DataLoader(torch.ones(40, 4), 2))


if __name__ == "__main__":
    name, _, fixed = sys.argv[1].partition(":")
    globals()[name](bool(fixed))
    tell(sys.argv[1], {"wall": marks[-1] - marks[0], **at_last_step})
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
