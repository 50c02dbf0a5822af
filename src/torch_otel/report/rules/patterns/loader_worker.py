"""A loader's worker is stuck or dead."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.analysis import Analysis
from torch_otel.report.analysis.endings import WORKER_DIED
from torch_otel.report.analysis.scene import Scene
from torch_otel.report.rules.bottleneck import at
from torch_otel.report.rules.finding import Finding
from torch_otel.report.rules.patterns.explanation import Explanation, its_peers


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    if not finding.ranks or not all(rank in scene for rank in finding.ranks):
        return None
    who, first = words.rank_list(finding.ranks), scene[finding.ranks[0]]
    end = analysis.run.ranks[finding.ranks[0]].exit
    error = (end.error or "") if end and finding.cause == "exception" else ""
    if died := WORKER_DIED.search(error):
        return Explanation(
            "loader_worker",
            finding.ranks,
            f"A DataLoader worker of {who} died: it {died[1].replace('is ', 'was ', 1)}.",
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
