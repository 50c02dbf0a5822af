"""The real `torch-otel serve`, and a job's spans to send to it."""

import json
import re
import urllib.error
import urllib.request

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from tests.support.launching import TORCH_OTEL, Job, eventually
from tests.support.long_runs import SteppingRank
from torch_otel.export import otlp_json

PROTOBUF, JSON = "application/x-protobuf", "application/json"


class Pair:
    """Two ranks on a clock that is moved by hand. Each call gives the spans that it made."""

    def __init__(self, run, size=2, **settings):
        settings = {"trace_first": 3, "trace_every": 25, "stall_timeout": 10} | settings
        self.ranks = [SteppingRank(size, n, run=run, **settings) for n in (0, size - 1)]

    def train(self, steps, late=lambda step: 0.0, everyone=0.0, seconds=0.1):
        """The last rank waits for its data for `late` more than `everyone` does."""
        for delay in map(late, range(steps)):
            self.ranks[0].step(seconds, data=everyone, waiting=delay)
            self.ranks[1].step(seconds, data=everyone + delay)
        return self._spans()

    def hang(self, seconds=12):
        """The last rank never arrives at the next collective."""
        self.ranks[0].issue()
        for _ in range(seconds):
            for rank in self.ranks:
                rank.turn(after=1)
        return self._spans()

    def end(self):
        for rank in self.ranks:
            rank.finish()
        return self._spans()

    def _spans(self):
        spans = [span for rank in self.ranks for _, batch in rank.batches for span in batch]
        for rank in self.ranks:
            rank.batches.clear()
        return spans


def whole_run(run, late=0.0, steps=60, **settings):
    job = Pair(run, **settings)
    return job.train(steps, lambda step: late) + job.end()


def encoded(spans, form=PROTOBUF):
    if form == PROTOBUF:
        return encode_spans(spans).SerializeToString()
    return json.dumps(otlp_json.encode_spans(spans)).encode()


def widened(spans, size, ranks=None):
    """A request in which every rank but the last is a copy of the first of a `Pair`."""
    first, last = (
        [span for span in spans if span.attributes["pytorch.rank"] == n and span.name != "step"]
        for n in (0, size - 1)
    )
    model, pieces = encode_spans(first), []
    own = [s for each in model.resource_spans for scope in each.scope_spans for s in scope.spans]
    values = [(pair.key, pair.value) for span in own for pair in span.attributes]
    numbers, hosts = ([v for k, v in values if k == key] for key in ("pytorch.rank", "host.name"))
    for rank in ranks or range(size):
        for value in numbers:
            value.int_value = rank
        for value in hosts:
            value.string_value = f"node{rank}"
        for span in own:
            span.name = re.sub(r"^rank \d+", f"rank {rank}", span.name)
            span.span_id = rank.to_bytes(2, "big") + span.span_id[2:]
            span.parent_span_id = span.parent_span_id and span.span_id[:2] + span.parent_span_id[2:]
        pieces.append(encoded(last) if rank == size - 1 else model.SerializeToString())
    return b"".join(pieces)  # protobuf merges messages that follow one another


def ask(url, body=None, **headers):
    """The status, the body and the headers of the answer."""
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        answer = urllib.request.urlopen(urllib.request.Request(url, body, named), timeout=120)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.status, answer.read(), answer.headers


def send(url, spans, **headers):
    status, body, _ = ask(f"{url}/v1/traces", encoded(spans), Content_Type=PROTOBUF, **headers)
    assert status == 200, body


class Server(Job):
    """Its runs are in `out`, and what its hook was given is in `hooked`."""

    def __init__(self, folder, *options, port=0, **settings):
        super().__init__(folder)
        self._words = "serve", "--port", port, "--on-finding", "sh -c 'cat >>hooked'", *options
        self._settings = settings
        self.begin()

    def begin(self):
        self.start(TORCH_OTEL, *self._words, **self._settings)

        def addresses():
            assert self.processes[-1].poll() is None, self.output
            return re.findall(r"serving at (\S+)", self.output)[len(self.processes) - 1 :]

        (self.url,) = eventually(addresses)

    @property
    def hooked(self):
        path = self.folder / "hooked"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return list(map(json.loads, lines))

    def runs(self, **headers):
        listed = json.loads(ask(f"{self.url}/runs.json", **headers)[1])["runs"]
        return {run["run_id"]: run for run in listed}

    def ended(self, run, **headers):
        eventually(lambda: self.runs(**headers).get(run, {}).get("state") == "ended")
        return self.runs(**headers)[run]
