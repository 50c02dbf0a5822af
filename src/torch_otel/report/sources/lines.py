"""Lines of text out of a file, without holding the file in memory."""

from __future__ import annotations

import gzip
import io
from collections.abc import Iterator

import webencodings  # type: ignore[import-untyped]

_CHUNK_BYTES = 2**16


def read(file: io.BufferedReader, longest: int, skip: range = range(0)) -> Iterator[str]:
    """Each line with its ending, which is always a line feed.

    A line of over `longest` characters may come in pieces, the first of which is over `longest`.
    Bytes that aren't UTF-8 become the surrogates U+DC80 to U+DCFF, for the caller to judge.
    In a file that is as we wrote it, the lines that begin in the bytes `skip` are passed over.
    """
    stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    chunks = iter(lambda: stream.read1(_CHUNK_BYTES), b"")
    if skip and file.peek(2)[:2] == b'{"':
        chunks = iter(lambda: next_line(file, longest, skip), b"")
    texts, _ = webencodings.iter_decode(chunks, "utf-8", errors="surrogateescape")
    endings = io.IncrementalNewlineDecoder(None, translate=True)
    pieces, length = list[str](), 0
    for text in map(endings.decode, texts):
        start = 0
        while end := text.find("\n", start) + 1:
            pieces.append(text[start:end])
            yield _take(pieces)
            start, length = end, 0
        pieces.append(text[start:])
        length += len(text) - start
        if length > longest:
            yield _take(pieces)
            length = 0
    if last := _take(pieces) + endings.decode("", final=True):
        yield last


def next_line(file: io.BufferedReader, longest: int, skip: range) -> bytes:
    if file.tell() in skip:
        file.seek(skip.stop - 1)
        file.readline(longest)
    return file.readline(longest)


def _take(pieces: list[str]) -> str:
    line = "".join(pieces)
    pieces.clear()
    return line
