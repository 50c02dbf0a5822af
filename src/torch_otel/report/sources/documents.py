"""JSON documents out of a file, one at a time, however it was saved or cut."""

from __future__ import annotations

import io
import json
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

from torch_otel.model.step_table import Block
from torch_otel.report.collected import otlp
from torch_otel.report.collected.otlp import Span
from torch_otel.report.errors import InputError
from torch_otel.report.sources import export_lines, lines

MOST_CHARACTERS = 128 * 2**20
"""In a line, or in a file that is pretty-printed."""
_SPACE = re.compile(r"[\s\ufeff\x00]*")
_PART_OF_A_TOKEN = re.compile(r"[\w.+\\-]{0,6}")
_LINE_STARTS = ('{"resource', '{"format":')
"""Of an export request and a block of steps."""


def read(
    path: Path,
    on_cut: Callable[[str], object],
    on_progress: Callable[[int], object],
    skip: range = range(0),
) -> Iterator[tuple[int, Iterable[Span | Block]]]:
    """Each document's line number and contents. `on_progress` gets the count of bytes read so far.

    Iterating over the spans raises one of `errors.MALFORMED` where a document isn't OTLP.
    """
    number = 0
    try:
        with path.open("rb") as raw:
            text = lines.read(raw, MOST_CHARACTERS, skip)
            for line in text:
                number += 1
                if len(line) > MOST_CHARACTERS:
                    raise InputError(f"{path}:{number}: the line is longer than 128 MiB")
                if not line.isascii():
                    _check_text(path, number, line)
                if (spans := export_lines.decode(line)) is not None:
                    yield number, spans
                else:
                    number = yield from _irregular(path, number, line, text, on_cut)
                on_progress(raw.tell() if raw.seekable() else 0)
    except EOFError:
        on_cut(f"{path}: the compressed file is cut short after line {number}")
    except RecursionError:
        raise InputError(f"{path}:{number}: the JSON is nested too deeply") from None
    except (OSError, zlib.error, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}:{max(number, 1)}: {cause}") from None


def _check_text(path: Path, number: int, line: str) -> None:
    # A kill may cut the last character in half.
    if re.search("[\udc80-\udcff]", line if line.endswith("\n") else line[:-3]):
        raise InputError(f"{path}:{number}: not UTF-8 text; OTLP must be JSON here, not protobuf")


def _irregular(
    path: Path, number: int, text: str, rest: Iterator[str], on_cut: Callable[[str], object]
) -> Generator[tuple[int, Iterable[Span | Block]], None, int]:
    """Reads a line that is not one plain export request, and returns the last line number read.

    It may hold several documents, the start of a pretty-printed one, or one that was cut short.
    """
    decoder, position, read_rest = json.JSONDecoder(), 0, False
    line, counted = number, 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            document, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            last = len(text.rstrip("\x00\n\r\t "))
            cut_token = _PART_OF_A_TOKEN.fullmatch(text, min(error.pos, last), last)
            unfinished = cut_token or error.msg.startswith("Unterminated")
            if unfinished and not read_rest:
                read_rest, more = True, _remainder(rest)
                if text[position:last] in "{[" or error.pos >= last or not more.strip():
                    if len(more) > MOST_CHARACTERS:
                        raise InputError(
                            f"{path}:{line}: an unfinished line, or pretty-printed JSON over 128 MiB"
                        ) from None
                    text += more
                    continue
            elif unfinished and _is_cut_line(text[position:last]):
                on_cut(f"{path}:{line}: the last line is cut short, and was left out")
                break
            where = number + error.lineno - 1
            begun = f", in the document begun on line {line}" if where != line else ""
            raise InputError(
                f"{path}:{where}: not JSON: {error.msg} (column {error.colno}){begun}"
            ) from None
        yield line, otlp.items(document)
    return number + text.rstrip("\n").count("\n")


def _remainder(rest: Iterator[str]) -> str:
    """The rest of the file, or enough of it to show that it is over the limit."""
    text = io.StringIO()
    for line in rest:
        text.write(line)
        if text.tell() > MOST_CHARACTERS:
            break
    return text.getvalue()


def _is_cut_line(text: str) -> bool:
    start = text[:20].replace(" ", "")
    return "\n" not in text and begins_as_ours(start)


def begins_as_ours(text: str) -> bool:
    return any(text.startswith(start) or start.startswith(text) for start in _LINE_STARTS)
