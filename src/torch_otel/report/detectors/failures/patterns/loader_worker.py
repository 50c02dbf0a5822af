"""A loader's worker is stuck or dead."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.collected.otlp import Span
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.failures.patterns.explanation import Explanation, its_peers
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.endings import WORKER_DIED
from torch_otel.report.facts.stops.positions import Scene

_HUNG_UP = ("ConnectionResetError", "ConnectionRefusedError", "BrokenPipeError", "EOFError")


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    if not finding.ranks or not all(rank in scene for rank in finding.ranks):
        return None
    who, first = words.rank_list(finding.ranks), scene[finding.ranks[0]]
    end = analysis.run.ranks[finding.ranks[0]].exit
    error = (end.error or "") if end and finding.cause == "exception" else ""
    if end and finding.cause == "exception" and (how := _death(end)):
        return Explanation(
            "loader_worker",
            finding.ranks,
            f"A DataLoader worker of {who} died: it {how}.",
            "Killed is most often the out-of-memory killer, and a bus error a full /dev/shm. "
            "Otherwise run with num_workers=0 to see the fault in the rank itself.",
        )
    waits = all("in _try_get_data" in scene[rank].stack for rank in finding.ranks)
    if not ((finding.kind == "hang" and waits) or "DataLoader timed out" in error):
        return None
    seen = "in the loader's worker" in first.stack and first.place
    worker = f"is stuck in {seen.function}{at(seen)}" if seen else "gives no batch"
    return Explanation(
        "loader_worker",
        finding.ranks,
        f"{words.sentence(who)} waits for its DataLoader, whose worker {worker}{its_peers(scene, finding.ranks)}.",
        "Look at what the worker reads there, and at that sample. The DataLoader's timeout makes this an error.",
    )


def _death(end: Span) -> str | None:
    if died := WORKER_DIED.search(end.error or ""):
        return died[1].replace("is ", "was ", 1)
    # A rank fetches each batch's memory from the worker, and may find it gone before torch does.
    fetching = all(f"in {name}" in end.stack for name in ("_try_get_data", "rebuild_storage_fd"))
    if fetching and end.attributes.get(names.ERROR_TYPE) in _HUNG_UP:
        return "ended while it was handing over a batch"
    return None
