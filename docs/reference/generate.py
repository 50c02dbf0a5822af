"""Fills the marked parts of the reference from the definitions: `make reference`."""

import argparse
import ast
import importlib
import inspect
import re
from pathlib import Path

import torch_otel
from torch_otel import cli
from torch_otel.export import filing
from torch_otel.model import names, settings

PAGES = sorted(Path(__file__).parent.glob("*.md"))
PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def described(module, kind=None):
    """Each run of assignments that ends in a docstring: their names, the text, and its line."""
    body = ast.parse(inspect.getsource(module)).body
    if kind:
        body = next(node.body for node in body if getattr(node, "name", None) == kind)
    run, last_line = [], 0
    for node in body:
        run = run if node.lineno == last_line + 1 else []
        if isinstance(node, ast.Assign | ast.AnnAssign):
            run.append(ast.unparse(getattr(node, "target", None) or node.targets[0]))
        elif run and isinstance(node, ast.Expr):
            yield run, " ".join(node.value.value.split()), node.lineno
            run = []
        last_line = node.end_lineno


def api():
    chosen = "instrument", "uninstrument", "flush", "step", "set_step", "add_items", "wait_counter"
    text = ""
    for name in (*chosen, "ddp_logging_data", "load_report"):
        function = getattr(torch_otel, name)
        given = inspect.signature(function)
        bare = [each.replace(annotation=each.empty) for each in given.parameters.values()]
        shown = "(**settings)" if name == "instrument" else inspect.Signature(bare)
        text += f"### `{name}{shown}`\n\n{inspect.getdoc(function)}\n\n"
    return text


def commands():
    parsers = next(a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    text = ""
    for name, parser in parsers.choices.items():
        rows = [
            [f"`{' '.join(filter(None, (*each.option_strings, value_of(each))))}`", each.help or ""]
            for each in parser._actions[1:]
        ]
        text += f"## {name}\n\n{parser.description}\n\n"
        text += table(["Argument", "Meaning, and (default)"], rows) + "\n" if rows else ""
    return text


def value_of(action):
    return None if action.nargs == 0 else action.metavar or action.dest.upper()


def all_settings():
    defaults = settings.Settings._field_defaults
    rows = [
        [f"`{name.upper()}`", "" if defaults[name] is None else f"`{defaults[name]}`", text]
        for (name,), text, _ in described(settings, "Settings")
    ]
    return table(["Name", "Default", "Meaning"], rows)


def attributes():
    lines, rows, last = inspect.getsource(names).splitlines(), [], None
    for run, text, line in described(names):
        heading = next((each for each in reversed(lines[:line]) if each.startswith("#")), "")
        if heading.startswith("# On: "):
            values = (getattr(names, each) for each in run)
            listed = ", ".join(f"`{value}{'<name>' * value.endswith('.')}`" for value in values)
            rows.append([heading.removeprefix("# On: ") * (heading != last), listed, text])
            last = heading
    return table(["On", "Attribute", "Meaning"], rows)


def metrics():
    every = *names.METRICS, *names.VERDICT_METRICS
    rows = [[f"`{each.name}`", each.kind, f"`{each.unit}`", each.description] for each in every]
    return table(["Name", "Kind", "Unit", "Meaning"], rows)


def files():
    def row(kind, text):
        name = f"`{kind.name}{'' if kind.is_replaced else '.<part>'}.{kind.extension}`"
        when_full = "The oldest part goes" + ", but never the first" * kind.keeps_first
        return [
            name,
            text,
            f"{kind.share:.0%}",
            "It is replaced" if kind.is_replaced else when_full,
        ]

    texts = {getattr(filing, run[0]): text for run, text, _ in described(filing)}
    rows = [row(kind, texts[kind]) for kind in filing.KINDS]
    return table(["Kind", "Holds", "Share of the limit", "When that is full"], rows)


def fields_of(name):
    module = importlib.import_module(f"torch_otel.report.{FIELDS[name]}")
    return table(
        ["Key", "Holds"], [[f"`{run[0]}`", text] for run, text, _ in described(module, name)]
    )


FIELDS = {
    "Finding": "detectors.finding",
    "Bottleneck": "detectors.bottleneck",
    "Fault": "detectors.correctness",
    "Budget": "facts.steps.budget",
}
MAKERS = {each.__name__: each for each in (api, commands, all_settings, attributes, metrics, files)}


def filled(page):
    def fill(part):
        return part[1] + (fields_of(part[2]) if part[2] in FIELDS else MAKERS[part[2]]()) + part[3]

    return PART.sub(fill, page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page))
