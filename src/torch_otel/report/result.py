"""The report as an object, for notebooks and experiment trackers."""

from __future__ import annotations

import copy
import html
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch_otel.model.public import public
from torch_otel.report.collected.run import Run, Wanted, window
from torch_otel.report.detectors.bottleneck import Bottleneck
from torch_otel.report.detectors.correctness import Fault
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.errors import naming_wrong_types
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps.budget import Budget
from torch_otel.report.present import page, summary, terminal
from torch_otel.report.sources import reader as reading
from torch_otel.report.sources.attempts import Loaded


@public
@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """What `torch-otel report` says of a run. Its fields are the JSON's keys of the same names."""

    run_id: str
    world_size: int
    steps: int
    verdict: str
    findings: list[Finding]
    bottlenecks: list[Bottleneck]
    budget: Budget | None
    layout: dict[str, int]
    throughput: dict[str, dict[str, Any]]
    notes: list[str]
    correctness: list[Fault] = field(default_factory=list, kw_only=True)
    _summary: dict[str, Any] = field(kw_only=True)
    _analysis: Analysis | None = field(kw_only=True)
    _page: str = field(default="", kw_only=True)
    """In a pickle, it takes the place of `_analysis`, whose classes are ours to change."""

    @classmethod
    def of(cls, loaded: Loaded) -> Report:
        with naming_wrong_types(loaded.run.run_id):
            analysis = Analysis(loaded.run)
            diagnosis = summary.diagnose(analysis, loaded)
            found = summary.summarize(analysis, loaded, diagnosis)
        plain = ("run_id", "world_size", "steps", "verdict", "layout", "throughput", "notes")
        fields = {name: found[name] for name in plain} | diagnosis._asdict()
        return cls(**fields, _summary=found, _analysis=analysis)

    def to_dict(self) -> dict[str, Any]:
        """What `report --json` prints."""
        return copy.deepcopy(self._summary)

    def to_html(self) -> str:
        """The page that `report --html` writes."""
        return page.render(self._summary, self._analysis) if self._analysis else self._page

    def metrics(self) -> dict[str, float]:
        """Flat numbers for an experiment tracker, such as `goodput` and `budget/data` (a share)."""
        found: dict[str, float] = {"steps": self.steps, "findings": len(self.findings)}
        found |= {
            f"throughput/{unit}": each["per_second"] for unit, each in self.throughput.items()
        }
        if budget := self.budget:
            found |= {"wall": budget.wall, "goodput": budget.goodput}
            found |= {f"budget/{part}": s / budget.wall for part, s in budget.parts.items()}
        for each in reversed(self.bottlenecks):
            if each.share is not None:
                found[f"bottleneck/{each.cause}"] = each.share
        found |= {f"correctness/{each.cause}": 1 for each in self.correctness}
        return found

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_analysis": None, "_page": self.to_html()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """0.1.0 pickled no page, so its report gets one without the charts."""
        vars(self).update({"correctness": [], **state}, _analysis=None)
        if "_page" not in state:
            vars(self)["_page"] = page.render(self._summary, Analysis(Run(self.run_id, "")))

    def __str__(self) -> str:
        return terminal.render(self._summary)

    def __repr__(self) -> str:
        return f"<Report of run {self.run_id!r}: {self.verdict!r}>"

    def _repr_html_(self) -> str:
        """In a frame, so that the page's style doesn't reach the notebook."""
        style = "width:100%;height:800px;border:0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'


@public
def load_report(
    source: str | os.PathLike[str],
    *more: str | os.PathLike[str],
    run: str | None = None,
    headers: Mapping[str, str] | None = None,
    lookback_days: float = 7.0,
    steps: tuple[int | None, int | None] = (None, None),
) -> Report:
    """Read folders, files or Jaeger URLs as `torch-otel report` does. It doesn't import torch.

    `run` is a run's id or the start of one, and the default is the newest. `headers` and
    `lookback_days` are for Jaeger. `steps` is the first and the last to judge, as `--steps` has them.
    Raises `InputError`, which names the cause, for unreadable input.
    """
    listed = [os.fspath(each) for each in (source, *more)]
    return Report.of(
        reading.load(listed, run, headers, lookback_days * 86_400, keeping=Wanted(window(*steps)))
    )
