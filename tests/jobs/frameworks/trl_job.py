"""TRL's GRPOTrainer, which generates before every second step. A stopwatch times the generation."""

import time

import datasets
import planted
import transformers
import trl

generating = []


class TimedTrainer(trl.GRPOTrainer):
    def _generate_and_score_completions(self, *args, **kwargs):
        start = time.monotonic()
        try:
            return super()._generate_and_score_completions(*args, **kwargs)
        finally:
            generating.append(time.monotonic() - start)


def brevity(completions, **_):
    return [-float(len(each)) for each in completions]


planted.slow_down()
transformers.set_seed(0)
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=planted.word_tokenizer(500), pad_token="<pad>", eos_token="</s>"
)
config = transformers.Qwen2Config(
    vocab_size=len(tokenizer),
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    eos_token_id=tokenizer.eos_token_id,
    pad_token_id=tokenizer.pad_token_id,
)
trainer = TimedTrainer(
    model=transformers.Qwen2ForCausalLM(config),
    processing_class=tokenizer,
    reward_funcs=brevity,
    train_dataset=datasets.Dataset.from_list([{"prompt": f"{n} {n // 2} 1"} for n in range(400)]),
    args=trl.GRPOConfig(
        "checkpoints",
        max_steps=planted.STEPS,
        per_device_train_batch_size=4,
        num_generations=2,
        steps_per_generation=2,
        max_completion_length=40,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        ddp_backend="gloo",
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    ),
)
seconds = trainer.train().metrics["train_runtime"]
planted.tell(steps=trainer.state.global_step, rollout=sum(generating) / seconds)
planted.leave()
