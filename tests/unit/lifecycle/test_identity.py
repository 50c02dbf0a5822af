import random

import torch.distributed as dist

from torch_otel.lifecycle.identity import agree
from torch_otel.model.identity import Identity


def test_ranks_agree_on_an_id_and_a_restart_on_the_same_store_gets_another():
    store, attempts = dist.HashStore(), []
    for size in (4, 4, 2, 4):
        world = [Identity(f"{random.random()}", rank=rank, world_size=size) for rank in range(size)]
        world = [agree(identity, store) for identity in random.Random(size).sample(world, size)]
        (agreed,) = {identity.attempt_id for identity in world}
        attempts.append(agreed)
    assert len(set(attempts)) == 4


def test_traffic_to_the_store_does_not_grow_with_the_world():
    class Counting:
        def __init__(self):
            self.store, self.calls = dist.HashStore(), 0

        def __getattr__(self, name):
            self.calls += 1
            return getattr(self.store, name)

    for size in (8, 16384):
        agree(Identity("a", rank=size - 1, world_size=size), store := Counting())
        assert store.calls == 2
