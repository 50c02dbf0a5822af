"""Hugging Face's Trainer: torch-otel run -- python hugging_face_trainer.py"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2))
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (80, 16))]
arguments = TrainingArguments("checkpoints", max_steps=10, use_cpu=True, report_to=[])
Trainer(model, arguments, train_dataset=texts).train()
