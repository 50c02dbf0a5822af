"""Finds the rank that raised an exception of its own, and not the peers that it took with it."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import Rank
from torch_otel.report.detectors.failures import failure_wording
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.endings import WORKER_DIED, standing_error

_CONSEQUENCES = ("KeyboardInterrupt", "DistNetworkError", "DistStoreError", "DistBackendError")


def find(analysis: Analysis) -> list[Finding]:
    ranks = analysis.run.ranks
    raised = {n: r.exit for n, r in ranks.items() if r.exit and _raised_its_own(r, r.exit)}
    return [failure_wording.first_to_raise(analysis, raised)] if raised else []


def _raised_its_own(rank: Rank, exit_span: Span) -> bool:
    if exit_span.error is None or failure_wording.error_type(exit_span).endswith(_CONSEQUENCES):
        return False
    if rank.stop and rank.stop.at < exit_span.start:  # both times are from one host
        return False
    if WORKER_DIED.search(exit_span.error):
        return True
    call = standing_error(rank)
    rejected = call is not None and not call.attributes.get(names.SEQUENCE) and call.name != "recv"
    return call is None or rejected  # a call that the backend refused is the rank's own doing
