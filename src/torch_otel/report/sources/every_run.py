"""Goes through all the runs that some sources hold, one at a time."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from torch_otel.report.errors import InputError
from torch_otel.report.sources import listing, reader
from torch_otel.report.sources.attempts import Loaded


def load(
    sources: Sequence[str],
    headers: Mapping[str, str],
    lookback_s: float,
    on_problem: Callable[[str], object],
) -> Iterator[Loaded]:
    """The last attempt of each. A run that can't be read is told of, and stops no other."""
    seen: set[str] = set()
    for group in _groups(sources, on_problem):
        wanted: list[str | None] = [None]
        for run in wanted:
            try:
                loaded = reader.load(group, run, headers, lookback_s)
            except InputError as error:
                on_problem(str(error))
                continue
            wanted += loaded.others if run is None else ()
            if loaded.run.run_id not in seen and loaded.run.is_a_job:
                seen.add(loaded.run.run_id)
                yield loaded


def _groups(sources: Sequence[str], on_problem: Callable[[str], object]) -> list[list[str]]:
    """The run folders of one name belong together, whichever host's they are. So does all the rest."""
    folders = [path for each in sources if (path := Path(os.path.expanduser(each))).is_dir()]
    rest = [each for each in sources if Path(os.path.expanduser(each)) not in folders]
    by_name: dict[str, dict[str, None]] = defaultdict(dict)
    for path in listing.data_files(folders, on_problem):
        if listing.stem_and_kind(path):
            by_name[path.parent.name][str(path.parent)] = None
        elif not listing.is_unrelated(path):
            rest.append(str(path))
    return [*map(list, by_name.values()), *[rest] * bool(rest)]
