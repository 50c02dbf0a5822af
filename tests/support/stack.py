"""The real Collector, Jaeger and Prometheus on loopback, with the files of collector-config/."""

import contextlib
import json
import shutil
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from urllib.parse import urlencode

from tests.support import programs
from tests.support.launching import ROOT, environment, eventually, free_port
from tests.support.serving import Server
from tests.support.telemetry import Telemetry

CONFIG = ROOT / "collector-config"
ALL_TIME = {
    "query.start_time_min": "2020-01-01T00:00:00Z",
    "query.start_time_max": "2200-01-01T00:00:00Z",
}


def address():
    return f"127.0.0.1:{free_port()}"


def get(url, **query):
    with urllib.request.urlopen(f"{url}?{urlencode(query)}", timeout=120) as response:
        return json.load(response)


@contextlib.contextmanager
def sick_collector(kind):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if kind != "refusing":
            server.listen()

        def dribble():
            with contextlib.suppress(OSError):
                while True:
                    with server.accept()[0] as client:
                        for byte in b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n":
                            client.send(bytes([byte]))
                            time.sleep(0.3)

        if kind == "slow":
            threading.Thread(target=dribble, daemon=True).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


class Stack(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.jaeger_otlp, self.jaeger_ui, self.metrics, self.prometheus, self.judge = (
            address() for _ in range(5)
        )

    def serve(self, name, arguments, ready_at, **variables):
        log = self.folder / f"{name}-{ready_at.rpartition(':')[2]}.log"
        process = subprocess.Popen(
            [programs.find(name), *map(str, arguments)],
            env=environment(**variables),
            stdout=self.enter_context(log.open("ab")),
            stderr=subprocess.STDOUT,
        )
        self.callback(process.wait)
        self.callback(process.kill)

        def listening():
            assert process.poll() is None, log.read_text()
            host, _, port = ready_at.partition(":")
            with socket.socket() as probe:
                return probe.connect_ex((host, int(port))) == 0

        eventually(listening)
        return process

    def start_jaeger(self):
        addresses = {"JAEGER_OTLP_ADDRESS": self.jaeger_otlp, "JAEGER_UI_ADDRESS": self.jaeger_ui}
        arguments = ["--config", CONFIG / "jaeger.yaml"]
        self.serve("jaeger", arguments, self.jaeger_otlp, JAEGER_API_ADDRESS=address(), **addresses)

    def start_collector(self, *configs, grpc=None, **variables):
        """Returns its endpoints by protocol."""
        grpc, http = grpc or address(), address()
        variables |= {"JAEGER_ENDPOINT": self.jaeger_otlp, "METRICS_ADDRESS": self.metrics}
        variables["SERVE_ENDPOINT"] = f"http://{self.judge}"
        arguments = [
            word
            for config in configs or ["collector.yaml"]
            for word in ("--config", CONFIG / config)
        ]
        self.serve(
            "otelcol", arguments, http, OTLP_GRPC_ADDRESS=grpc, OTLP_HTTP_ADDRESS=http, **variables
        )
        self.endpoints = {"grpc": f"http://{grpc}", "http/protobuf": f"http://{http}"}
        return self.endpoints

    def start_serve(self):
        """It sends its findings to the last Collector."""
        port, endpoint = self.judge.partition(":")[2], self.endpoints["grpc"]
        server = Server(self.folder / "serve", port=port, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
        self.server = self.enter_context(server)

    def settings(self, protocol, name):
        """Those that send a job of this name to the last Collector."""
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.endpoints[protocol],
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_SERVICE_NAME": name,
            "OTEL_METRIC_EXPORT_INTERVAL": 1000,
            "run_id": name,
        }

    def start_prometheus(self, every="1s"):
        config = (CONFIG / "prometheus.yaml").read_text().replace("collector:8889", self.metrics)
        (self.folder / "prometheus.yaml").write_text(config.replace("15s", every))
        shutil.copy(CONFIG / "rules.yaml", self.folder)
        arguments = [
            f"--config.file={self.folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={self.folder / 'tsdb'}",
            "--enable-feature=exemplar-storage",
            f"--web.listen-address={self.prometheus}",
        ]
        self.serve("prometheus", arguments, self.prometheus)

    def query(self, expression):
        try:
            found = get(f"http://{self.prometheus}/api/v1/query", query=expression)["data"][
                "result"
            ]
        except urllib.error.HTTPError as error:
            if error.code != 503:  # still starting
                raise
            return []
        return [(series["metric"], float(series["value"][1])) for series in found]

    def traces(self, service, **query):
        query = {"query.service_name": service, "query.num_traces": 10_000, **ALL_TIME, **query}
        try:
            return Telemetry(
                [("", get(f"http://{self.jaeger_ui}/api/v3/traces", **query)["result"])]
            )
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise
            return Telemetry([])
