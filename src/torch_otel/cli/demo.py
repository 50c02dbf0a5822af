"""`torch-otel demo`."""

from __future__ import annotations

import argparse
import sys
import tempfile
from importlib import resources
from pathlib import Path

from torch_otel.cli import run
from torch_otel.model import settings

CASES = {
    "straggler": "Rank 1 has a slow data loader",
    "input-bound": "Every rank waits for its data, and none is at fault",
    "hang": "Rank 1 runs out of batches first, and rank 0 waits for it until it times out",
    "pipeline": "A pipeline doesn't split its batches, so its stages take turns",
}
_IN_JAEGER = """
To see the same in Jaeger, start it from a clone of the project, and run again:
  docker compose -f collector-config/compose.yaml up -d
  OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4317 torch-otel demo
Then open http://localhost:16686 and find the operation "step" of the service torch-otel-demo."""


def demo(arguments: argparse.Namespace) -> int:
    if arguments.list:
        print("\n".join(f"{case:<12} {about}." for case, about in CASES.items()))
        return 0
    print(f"Starting two ranks. {CASES[arguments.case]}; the report should say so.", flush=True)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
    ]
    defaults = {"OTEL_SERVICE_NAME": "torch-otel-demo", "OMP_NUM_THREADS": "1"}
    defaults["PYTHONWARNINGS"] = "ignore:Failed to initialize NumPy"  # the demo needs none
    if arguments.case == "hang":
        defaults[settings.PREFIX + "STALL_TIMEOUT"] = "3"
    job = resources.files("opentelemetry.instrumentation.pytorch") / "demo.py"
    with tempfile.TemporaryDirectory(prefix="torch-otel-demo-") as folder:
        # The report names no line of our own package, so the job runs from a copy.
        script = Path(folder, "train.py")
        script.write_bytes(job.read_bytes())
        status = run.launch([*torchrun, str(script), arguments.case], arguments.out, defaults)
    if status == 0:
        print(_IN_JAEGER)
    return status
