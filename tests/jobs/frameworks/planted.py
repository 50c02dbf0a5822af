"""What the frameworks' jobs share. With the argument `slow`, rank 1 loses `DELAY_S` in each step's forward pass."""

import json
import os
import sys
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

STEPS, DELAY_S = 16, 0.3
IS_SLOW = "slow" in sys.argv


def slow_down(is_slow=IS_SLOW, wait=time.sleep):
    """Through torch's global hooks, so that the framework and its model stay as they are."""
    is_due = True

    def before_module(module, inputs):
        nonlocal is_due
        is_layer = isinstance(module, torch.nn.Linear | torch.nn.LayerNorm | torch.nn.Conv2d)
        if is_due and is_layer and torch.is_grad_enabled():
            is_due = False
            wait(DELAY_S)

    def after_update(*_):
        nonlocal is_due
        is_due = True

    if is_slow and os.environ["RANK"] == "1":
        torch.nn.modules.module.register_module_forward_pre_hook(before_module)
        register_optimizer_step_post_hook(after_update)


def tell(**counters):
    """The whole job's, by the framework's own count where it keeps one."""
    if os.environ.get("RANK", "0") == "0":
        os.write(1, f"\nTOLD {json.dumps([0, 'counted', counters])}\n".encode())


def leave():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def word_tokenizer(count):
    """Its words are the numbers below `count`."""
    import tokenizers

    words = "<pad>", "<s>", "</s>", *map(str, range(count))
    made = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<pad>")
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return made
