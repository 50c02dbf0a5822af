"""Hugging Face's Trainer, with accumulation."""

import planted
import torch
import transformers

LENGTH = 32
planted.slow_down()
config = transformers.GPT2Config(vocab_size=64, n_positions=LENGTH, n_embd=64, n_layer=2, n_head=2)
rows = torch.randint(64, (512, LENGTH), generator=torch.Generator().manual_seed(0))
arguments = transformers.TrainingArguments(
    "checkpoints",
    max_steps=planted.STEPS,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    include_num_input_tokens_seen="all",
    save_strategy="no",
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
    disable_tqdm=True,
)
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config),
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)
trainer.train()
tokens = trainer.state.num_input_tokens_seen
planted.tell(steps=trainer.state.global_step, samples=tokens // LENGTH, tokens=tokens)
planted.leave()
