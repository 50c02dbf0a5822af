"""Sources as people save, copy and break them. The run is one that the first release wrote."""

import codecs
import gzip
import http.server
import json
import re
import shutil
import threading

import pytest

from tests.support.launching import free_port
from tests.support.recorded import EARLIEST as RUN
from torch_otel import cli
from torch_otel.report.sources import documents

FOREIGN = {
    "resourceSpans": [
        {"scopeSpans": [{"spans": [{"name": "step", "traceId": "1" * 32, "spanId": "1" * 16}]}]}
    ]
}


@pytest.fixture
def read(capsys):
    def run(*arguments):
        status = cli.main(["report", "--json", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert (status, bool(out)) in ((0, True), (2, False))
        return err if status else json.loads(out)

    return run


@pytest.fixture(scope="module")
def lines():
    return [
        line for path in sorted(RUN.glob("*.traces.*")) for line in path.read_text().splitlines()
    ]


def test_a_run_folder_of_the_first_format_opens_whole(read, lines):
    summary = read(RUN)
    assert [(f["kind"], f["ranks"], f["cause"]) for f in summary["findings"]] == [
        ("straggler", [1], "data")
    ]
    assert (summary["world_size"], summary["steps"], summary["notes"]) == (2, 12, [])
    assert summary["spans"] == sum(line.count('"startTimeUnixNano"') for line in lines)
    waiting, late = (row for row in summary["collectives"] if row["operation"] == "all_reduce")
    assert waiting["waiting"] > 0.07 > 0.01 > late["waiting"]
    assert waiting["transfer"] == late["transfer"] < 0.01
    assert 100 < summary["throughput"]["samples"]["per_second"] < 200


def joined(lines, end="\n"):
    return "".join(line + end for line in lines).encode()


def with_value(lines, value):
    """Every list of attributes gains one with this value."""
    added = f'"attributes":[{{"key":"x","value":{value}}},{{'
    return joined(line.replace('"attributes":[{', added) for line in lines)


VARIANTS = {
    "one file": joined,
    "gzip": lambda lines: gzip.compress(joined(lines)),
    "crlf": lambda lines: joined(lines, "\r\n"),
    "bom": lambda lines: codecs.BOM_UTF8 + joined(lines),
    "boms of joined files": lambda lines: joined("\ufeff" + line for line in lines),
    "utf-16": lambda lines: joined(lines).decode().encode("utf-16"),
    "utf-16, big end first": lambda lines: (
        codecs.BOM_UTF16_BE + joined(lines).decode().encode("utf-16-be")
    ),
    "gzip of utf-16": lambda lines: gzip.compress(joined(lines, "\r\n").decode().encode("utf-16")),
    "cr": lambda lines: joined(lines, "\r"),
    "zeros left by a rotation": lambda lines: bytes(100) + joined(lines),
    "nan": lambda lines: with_value(lines, '{"doubleValue":NaN}'),
    "infinity": lambda lines: with_value(lines, '{"doubleValue":-Infinity}'),
    "huge float": lambda lines: with_value(lines, '{"doubleValue":1e999}'),
    "huge integer": lambda lines: with_value(lines, f'{{"intValue":{10**400}}}'),
    "lone surrogate": lambda lines: with_value(lines, '{"stringValue":"\\ud83d"}'),
    "nulls": lambda lines: joined(
        line.replace('"traceId"', '"events":null,"traceId"') for line in lines
    ),
    "blank lines": lambda lines: joined(lines, "\n \n"),
    "no last newline": lambda lines: joined(lines)[:-1],
    "no newline at all": lambda lines: joined(lines, ""),
    "pretty": lambda lines: joined(json.dumps(json.loads(line), indent=2) for line in lines),
    "pretty array": lambda lines: json.dumps(
        [json.loads(line) for line in lines], indent=1
    ).encode(),
    "other services": lambda lines: joined(
        [json.dumps(FOREIGN), '{"resourceLogs": []}', "{}", *lines]
    ),
    "duplicates": lambda lines: joined(lines * 2),
    "reversed": lambda lines: joined(lines[::-1]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_read_the_same(read, lines, tmp_path, variant):
    (tmp_path / "data").write_bytes(VARIANTS[variant](lines))
    summary, expected = read(tmp_path / "data"), read(RUN)
    assert [summary[key] for key in ("findings", "spans", "notes")] == [
        expected["findings"],
        expected["spans"],
        [],
    ]


def test_a_last_line_cut_anywhere_is_left_out_with_a_note(read, lines, tmp_path):
    for cut in (*range(1, 120), len(lines[0]) - 1):
        (tmp_path / "data").write_bytes(joined(lines) + lines[0][:cut].encode() + b"\n" * (cut % 2))
        summary = read(tmp_path / "data")
        assert summary["findings"][0]["ranks"] == [1]
        assert "cut short" in summary["notes"][0]


def test_a_last_line_cut_inside_any_kind_of_value_is_cut_and_a_malformed_one_is_not(
    read, lines, tmp_path
):
    last = '{"resourceSpans":[],"x":[false,-1.5e-07,"\\ud83d\\ude00\\n",null]}'
    for cut in range(20, len(last)):
        (tmp_path / "data").write_bytes(joined([*lines, last[:cut]]))
        assert "cut short" in read(tmp_path / "data")["notes"][0]
    (tmp_path / "data").write_bytes(joined([*lines, last[:-1] + ",}"]))
    assert f"data:{len(lines) + 1}: not JSON" in read(tmp_path / "data")


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_last_character_cut_in_half_is_a_cut_line(read, lines, tmp_path, cut):
    (tmp_path / "data").write_bytes(joined(lines) + '{"resourceSpans":["😀'.encode()[:-cut])
    assert "cut short" in read(tmp_path / "data")["notes"][0]


def test_a_compressed_file_that_is_cut_keeps_its_whole_lines(read, lines, tmp_path):
    (tmp_path / "data").write_bytes(gzip.compress(joined([*lines, lines[0]]))[:-30])
    summary = read(tmp_path / "data")
    assert summary["spans"] == read(RUN)["spans"]
    assert f"cut short after line {len(lines)}" in summary["notes"][0]


def test_a_missing_rank_is_named(read, tmp_path):
    shutil.copytree(RUN, tmp_path / "run", ignore=shutil.ignore_patterns("rank1.*"))
    summary = read(tmp_path / "run")
    assert (summary["missing_ranks"], summary["findings"]) == ([1], [])
    assert "no data from rank 1" in summary["notes"][0]
    assert "one on rank 1 can't be ruled out" in summary["verdict"]


@pytest.mark.parametrize("layout", ["folders", "one file"])
def test_of_several_runs_the_newest_is_taken(read, lines, tmp_path, layout):
    first = read(RUN)["run_id"]
    later = [line.replace(first, "later").replace('Nano":"1', 'Nano":"2') for line in lines]
    if layout == "folders":
        shutil.copytree(RUN, tmp_path / first)
        (tmp_path / "a").mkdir()
        (tmp_path / "a" / "rank0.host.1.traces.0000.jsonl").write_bytes(joined(later))
    else:
        (tmp_path / "all.json").write_bytes(joined(later + lines))
    summary = read(tmp_path)
    assert summary["run_id"] == "later"
    assert f"--run ID: {first}" in summary["notes"][-1]
    assert read(tmp_path, "--run", first)["run_id"] == first
    assert f"it has later, {first}" in read(tmp_path, "--run", "other")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"step,rank", "not JSON"),
        (b'{"resourceSpans": [{"scope', "not JSON"),
        (b"\xff\xfe\x00\x01 binary", "not UTF-8"),
        (b"17", "a JSON int"),
        (b'{"data": []}', "give its URL"),
        (b'{"resourceSpans": [3]}', "not OTLP"),
        (b"[" * 200_000, "nested too deeply"),
        (b" " * 400_000 + b"{}", "longer than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_anything_else_gives_the_file_line_and_cause(
    read, lines, tmp_path, monkeypatch, line, cause
):
    monkeypatch.setattr(documents, "MOST_CHARACTERS", 300_000)
    (tmp_path / "bad.jsonl").write_bytes(joined(lines[:1]) + line + b"\n" + joined(lines))
    message = read(tmp_path / "bad.jsonl")
    assert "bad.jsonl:2: " in message
    assert cause in message


def test_a_newer_format_is_refused_with_advice(read, lines, tmp_path):
    marker = '"torch_otel.format","value":{"intValue":"1"}'
    (tmp_path / "data").write_bytes(
        joined(line.replace(marker, marker.replace("1", "3")) for line in lines)
    )
    assert "format 3 is from a newer torch-otel; upgrade" in read(tmp_path / "data")


def test_nothing_to_read_is_an_error(read, tmp_path):
    assert "no such file" in read(tmp_path / "absent")
    assert "no .jsonl" in read(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    assert "no spans" in read(tmp_path)


def test_a_folder_from_each_host_and_linked_folders_read_as_one(read, tmp_path):
    for rank in (0, 1):
        shutil.copytree(
            RUN, tmp_path / f"host{rank}", ignore=shutil.ignore_patterns(f"rank{1 - rank}.*")
        )
    (tmp_path / "links").mkdir()
    for name in ("host0", "host1", "links"):
        (tmp_path / "links" / name).symlink_to(tmp_path / name)
    expected = read(RUN)
    assert read(tmp_path / "host0", tmp_path / "host1") == read(tmp_path / "links") == expected
    assert read(tmp_path / "host0", RUN) == expected


def test_the_start_of_an_id_will_do_unless_several_have_it(read, lines, tmp_path):
    first = read(RUN)["run_id"]
    named = [line.replace(first, name) for name in ("abc", "abcd", "abxy") for line in lines]
    (tmp_path / "all.json").write_bytes(joined(named))
    assert [read(tmp_path, "--run", given)["run_id"] for given in ("abx", "abc")] == ["abxy", "abc"]
    assert "several ids begin with 'ab'" in read(tmp_path, "--run", "ab")


def test_our_own_output_and_other_json_beside_a_run_are_skipped_with_a_note(read, tmp_path):
    shutil.copytree(RUN, tmp_path / "run")
    expected = read(tmp_path / "run", "--perfetto", tmp_path / "run" / "trace.json")
    (tmp_path / "run" / "report.json").write_text(json.dumps(expected, indent=2))
    (tmp_path / "run" / "log.jsonl").write_text('{"loss": 1}\n{"loss": 0.5}\n')
    (tmp_path / "run" / "schema.json").write_text('{"required": ["resourceSpans"]}')
    summary = read(tmp_path / "run")
    assert summary | {"notes": []} == expected
    assert [note.endswith("skipped: it is not OTLP data.") for note in summary["notes"]] == [
        True
    ] * 4


def test_lost_data_is_noted_before_any_number_of_unrelated_files(read, tmp_path):
    (shutil.copytree(RUN, tmp_path / "run") / "newer").symlink_to(tmp_path / "unmounted")
    with next((tmp_path / "run").glob("rank1.*.traces.*")).open("a") as file:
        file.write('{"resourceSpans":[')
    for number in range(10):
        (tmp_path / "run" / f"a{number}.json").write_text('{"loss": 1}')
    link, cut, *_, rest = read(tmp_path / "run")["notes"]
    assert ("leads nowhere" in link, "rank1" in cut, rest) == (
        True,
        True,
        "Skipped or cut short: 4 more.",
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r'"intValue":("-?\d+")', r'"stringValue":\1'),
        (r'"doubleValue":([^}]+)', r'"stringValue":"\1"'),
        (r'"intValue":"(-?\d+)"', r'"doubleValue":\1.0'),
        (r'"boolValue":(\w+)', r'"stringValue":"\1"'),
    ],
)
def test_values_saved_as_another_type_give_the_same_report(read, lines, tmp_path, old, new):
    (tmp_path / "data").write_bytes(joined(re.sub(old, new, line) for line in lines))
    assert read(tmp_path / "data") == read(RUN)


@pytest.mark.parametrize("value", ['"stringValue":"many"', '"doubleValue":1.5', '"boolValue":true'])
def test_a_value_that_cannot_be_its_type_is_refused_by_name(read, lines, tmp_path, value):
    key = '"pytorch.step.number","value":{'
    (tmp_path / "data").write_bytes(
        joined(line.replace(key + '"intValue":"3"', key + value) for line in lines)
    )
    assert re.search("pytorch.step.number is .*, not an integer", read(tmp_path / "data"))


@pytest.mark.parametrize("value", ['"NaN"', '"Infinity"', "1e999"])
def test_a_time_that_is_not_finite_is_refused_by_name(read, lines, tmp_path, value):
    first = r'("pytorch.history.data","value":{"arrayValue":{"values":\[{"doubleValue":)[^}]+'
    (tmp_path / "data").write_bytes(joined(re.sub(first, rf"\g<1>{value}", line) for line in lines))
    assert re.search("pytorch.history.data is .*, not a number", read(tmp_path / "data"))


def test_the_page_never_overwrites_data(read, tmp_path):
    (tmp_path / "run.jsonl").write_text("precious")
    assert "would overwrite" in read("--html", tmp_path / "run.jsonl", RUN)
    assert (tmp_path / "run.jsonl").read_text() == "precious"


@pytest.fixture
def proxy(lines):
    """Stands where an authenticating proxy would. The real Jaeger is in tests/backends."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            mode, route = self.path.split("?")[0].strip("/").split("/api/v3/")
            body = {
                "services": {"services": [] if mode == "empty" else ["job"]},
                "operations": {"operations": [{"name": "step"}]},
                "traces": {
                    "result": {
                        "resourceSpans": [r for x in lines for r in json.loads(x)["resourceSpans"]]
                    }
                },
            }[route]
            # A release of Jaeger knows one spelling of its parameters, and finds nothing without them.
            spelt = {"snake": "query.start_time_min=", "camel": "query.startTimeMin="}.get(mode, "")
            body = {} if route == "traces" and spelt not in self.path else body
            body = b"<html>" if mode == "html" else json.dumps(body).encode()
            self.send_response(200 if self.headers["Authorization"] else 401)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if mode == "cut" else body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_jaeger_with_credentials_bad_replies_and_no_server(read, proxy):
    login = ["--header", "Authorization: Bearer secret"]
    assert read(*login, f"{proxy}/ok")["findings"] == read(RUN)["findings"]
    assert read(proxy.replace("//", "//me:secret@") + "/ok/search?service=job")["steps"] == 12
    assert [read(*login, f"{proxy}/{mode}")["steps"] for mode in ("snake", "camel")] == [12, 12]
    assert "--header" in read(f"{proxy}/ok")
    assert "cut off" in read(*login, f"{proxy}/cut")
    assert "not JSON" in read(*login, f"{proxy}/html")
    assert "no traces" in read(*login, f"{proxy}/empty")
    unreachable = read(f"http://me:secret@127.0.0.1:{free_port()}")
    assert "can't reach" in unreachable
    assert "secret" not in unreachable
