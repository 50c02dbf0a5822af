"""Each rank has other processes save for it."""

import multiprocessing

import torch
import torch.distributed as dist

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for method in ("fork", "spawn"):
        arguments = [1], f"saved-{method}-{dist.get_rank()}"
        helper = multiprocessing.get_context(method).Process(target=torch.save, args=arguments)
        helper.start()
        helper.join()
    dist.barrier()
    dist.destroy_process_group()
