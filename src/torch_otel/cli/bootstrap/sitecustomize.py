"""`torch-otel run` puts this folder on PYTHONPATH, so each Python process of the job starts here.

It does what `opentelemetry-instrument` does, but leaves `sys.path` and the warning filters as they
were, and runs any `sitecustomize` that it hides. The job's Python may lack our package, or be older.
"""

import importlib
import importlib.util
import os
import sys
import warnings

_HERE = os.path.dirname(__file__)
_LAUNCHER = "opentelemetry.instrumentation.auto_instrumentation"


def _run_the_hidden_one() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # the import under way looks for one


def _instrument() -> None:
    if _LAUNCHER in sys.modules or not importlib.util.find_spec("torch_otel"):
        return
    for_children = os.environ.get("PYTHONPATH", "")
    # A Python process that the set-up itself starts must not come here too.
    others = (each for each in for_children.split(os.pathsep) if each != _HERE)
    os.environ["PYTHONPATH"] = os.pathsep.join(others)
    try:
        with warnings.catch_warnings():  # importing the SDK adds filters, and warns
            warnings.simplefilter("ignore")
            importlib.import_module(_LAUNCHER).initialize()
    finally:
        os.environ["PYTHONPATH"] = for_children


sys.path[:] = [each for each in sys.path if each != _HERE]
try:
    _run_the_hidden_one()
finally:
    _instrument()
