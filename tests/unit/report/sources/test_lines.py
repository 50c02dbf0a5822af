import codecs
import gzip
import io
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_otel.report.sources import lines

SAVED_AS = {
    "utf-8": str.encode,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}


def read(data, longest=1000):
    return lines.read(io.BufferedReader(io.BytesIO(data)), longest)


@pytest.mark.parametrize("saved_as", SAVED_AS)
@given(st.text("a\x00\r\n\u2028é😀", max_size=20), st.booleans(), st.integers(1, 9))
def test_lines_are_pythons_own_wherever_the_chunks_end(saved_as, text, compressed, chunk):
    data = SAVED_AS[saved_as](text)
    with mock.patch.object(lines, "_CHUNK_BYTES", chunk):
        found = list(read(gzip.compress(data) if compressed else data))
    assert found == list(io.StringIO(text, newline=None))


def test_an_endless_line_is_not_read_to_its_end():
    assert 1000 < len(next(read(gzip.compress(b"x" * 2**22)))) < 2**17
