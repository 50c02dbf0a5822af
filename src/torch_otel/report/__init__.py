"""The engine: it reads a run's steps and spans, and says what happened.

Imports run only down this list. Of the rest of torch-otel, it uses only `model`.

    result           the report as an object
    present/         JSON, the terminal, the page and Perfetto's trace
    compare/         what changed between two runs
    detectors/       pure functions from facts to findings
    facts/           what is true of a run, with no judgement of it
    sources/         folders, files and Jaeger, finished or still growing
    collected/       what is held of a run, in memory that doesn't grow with its length
    errors, words    used by all of them
"""

from torch_otel.report import old_pickles

old_pickles.register()
