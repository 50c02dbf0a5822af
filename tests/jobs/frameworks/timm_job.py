"""timm's dataset, loader, augmentation, model and optimizer, on JPEGs of noise."""

from pathlib import Path

import numpy as np
import planted
import timm
import timm.data
import timm.optim
import torch
from PIL import Image

BATCH = 4

planted.slow_down()
torch.distributed.init_process_group("gloo")
if torch.distributed.get_rank() == 0:
    random = np.random.default_rng(0)
    for number in range(2 * BATCH * planted.STEPS):
        (folder := Path("images", f"class{number % 4}")).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(80, 80, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
torch.distributed.barrier()

loader = timm.data.create_loader(
    timm.data.create_dataset("", "images"),
    input_size=(3, 64, 64),
    batch_size=BATCH,
    is_training=True,
    distributed=True,
    num_workers=1,
    device=torch.device("cpu"),
)
model = torch.nn.parallel.DistributedDataParallel(timm.create_model("test_resnet", num_classes=4))
optimizer = timm.optim.create_optimizer_v2(model, "adamw")
for images, classes in loader:
    torch.nn.functional.cross_entropy(model(images), classes).backward()
    optimizer.step()
    optimizer.zero_grad()
planted.tell(steps=len(loader), samples=len(loader.dataset))
planted.leave()
