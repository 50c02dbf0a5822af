"""Steps until a file named stop appears, then draws a random number and exits with 3."""

import os
import random
import sys
import time

import torch
from scenarios import tell

import torch_otel

torch_otel.instrument(trace_every=1)
random.seed(0)
while True:
    with torch_otel.step():
        torch.ones(1)
        time.sleep(0.05)
    if os.path.exists("stop"):
        break
tell("random", random.random())
tell("ended", time.time())
sys.exit(3)
