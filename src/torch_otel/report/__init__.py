"""Reads OTLP data and says what happened.

Imports run only down this list. Of the rest of torch-otel, it uses `model.names` and `model.ranks`.

    result           the report as an object
    render/          JSON, the terminal, the page and Perfetto's trace
    comparison/      what changed between two runs
    rules/           pure functions from an analysis to findings
    analysis/        facts about a run, with no judgement of them
    load/            folders, files and Jaeger, read into one run
    errors, words    used by all of them
"""
