"""`json.loads` for a line of OTLP, with its attribute lists decoded.

Attributes are most of the text, and most of them repeat from span to span. So their lists are cut
out, and each distinct pair is parsed once. Every piece must parse whole, which makes a cut in the
wrong place an error and never a wrong value. On any error the line is parsed the plain way.
"""

from __future__ import annotations

import json
from typing import Any

from torch_otel.report import otlp

_PLACEHOLDER = "-Infinity"  # the parser asks us what it stands for
_parse_prefix = json.JSONDecoder().raw_decode


class _Pairs(dict[str, tuple[str, Any]]):
    def __missing__(self, piece: str) -> tuple[str, Any]:
        text = f'{{"key":{piece}}}}}'
        pair, end = _parse_prefix(text)
        if end != len(text):
            raise ValueError("more than one pair")
        self[piece] = decoded = pair["key"], otlp.value_of(pair["value"])
        return decoded


def loads(line: str) -> Any:
    try:
        return json.loads(line) if _PLACEHOLDER in line else _load_in_pieces(line)
    except otlp.MALFORMED:
        return json.loads(line)


def _load_in_pieces(line: str) -> Any:
    space = " " if '": ' in line[:20] else ""
    head, *tails = line.split(f'"attributes":{space}[{{"key":')
    between, decode = f'}}}},{space}{{"key":', _Pairs().__getitem__
    lists, skeleton = [], [head]
    for tail in tails:
        pairs, rest = tail.split("}}]", 1)
        lists.append(otlp.Decoded(map(decode, pairs.split(between))))
        skeleton.append(rest)
    lists.reverse()
    return json.loads(
        f'"attributes":{_PLACEHOLDER}'.join(skeleton),
        parse_constant=lambda name: lists.pop() if name == _PLACEHOLDER else float(name),
    )
