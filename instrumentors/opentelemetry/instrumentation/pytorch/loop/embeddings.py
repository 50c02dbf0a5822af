"""What a model's embeddings are given: its tokens, or with no gradients, its generation."""

from __future__ import annotations

import torch
from opentelemetry.instrumentation.pytorch.loop import batches, phases

from torch_otel.probe import Call, Probe


def install(probe: Probe) -> None:
    def embed(call: Call) -> None:
        ids, table = batches.shape(call.args[0]), batches.shape(call.args[1])
        is_recomputed = torch._C._current_graph_task_id() >= 0
        if not (ids and table) or len(ids) != 2 or is_recomputed:
            return
        if not torch.is_grad_enabled():
            probe.loop.embeds_without_gradients(ids[1])
        elif ids[1] > 1 and ids != (1, table[0]):  # neither categories, nor every position once
            probe.loop.embeds(table, ids, is_first_work=phases.has_built_no_graph())

    probe.observe(torch.nn.functional, "embedding", embed)
