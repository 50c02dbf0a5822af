"""What started this job: the scheduler's name for it, and the workflow's trace."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from torch_otel.model import names, settings

_POD_SUFFIX = re.compile(r"(-(master|worker|launcher|node))?(-\d+)+(-[a-z0-9]{5})?$|-[a-z0-9]{5}$")
"""What a Job, a JobSet or Kubeflow adds to its own name to name a pod."""


def attributes() -> dict[str, str | bool]:
    found: dict[str, str | bool] = (
        {names.UNDER_RUN: True} if settings.RUNNER_NOTES in os.environ else {}
    )
    keys = names.JOB_SCHEDULER, names.JOB_NAME, names.JOB_ID
    return found | {
        key: str(value)[:200] for key, value in zip(keys, _job(), strict=False) if value
    }


def workflow() -> tuple[int, int] | None:
    """The ids of the span that `TRACEPARENT` names."""
    carrier = {"traceparent": os.environ.get("TRACEPARENT", "").strip().lower()}
    span = trace.get_current_span(
        TraceContextTextMapPropagator().extract(carrier)
    ).get_span_context()
    return (span.trace_id, span.span_id) if span.is_valid else None


def _job() -> tuple[object, ...]:
    """The innermost comes first: Ray runs on the other two."""
    environment, submitted = os.environ, {}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        submitted = dict(json.loads(environment["RAY_JOB_CONFIG_JSON_ENV_VAR"])["metadata"])
    if submitted or "RAY_JOB_ID" in environment:
        return (
            "ray",
            submitted.get("job_name"),
            submitted.get("job_submission_id") or environment.get("RAY_JOB_ID"),
        )
    if "SLURM_JOB_ID" in environment:
        return "slurm", environment.get("SLURM_JOB_NAME"), environment["SLURM_JOB_ID"]
    if "KUBERNETES_SERVICE_HOST" in environment:
        listed = re.findall(
            r"k8s\.job\.(name|uid)\s*=\s*([^,\s]+)", environment.get("OTEL_RESOURCE_ATTRIBUTES", "")
        )
        given = dict(listed)
        return (
            "kubernetes",
            given.get("name") or _POD_SUFFIX.sub("", socket.gethostname()),
            given.get("uid"),
        )
    return ()
