"""Forks during a gRPC export, to a collector that answers every call but the first."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from scenarios import tell

import torch_otel

# In a process of its own, because a gRPC server can't be forked.
COLLECTOR = """
import grpc, itertools, threading
from concurrent.futures import ThreadPoolExecutor
calls = itertools.count()
def export(request, context):
    if next(calls) == 0:
        print("holding", flush=True)
        threading.Event().wait()
    return b""
handlers = {"Export": grpc.unary_unary_rpc_method_handler(export)}
service = "opentelemetry.proto.collector.trace.v1.TraceService"
server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(service, handlers)])
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(port, flush=True)
server.wait_for_termination(120)
"""

torch_otel.instrument()
collector = subprocess.Popen([sys.executable, "-c", COLLECTOR], stdout=subprocess.PIPE)
try:
    exporter = OTLPSpanExporter(f"http://127.0.0.1:{int(collector.stdout.readline())}", timeout=30)
    with ThreadPoolExecutor(1) as pool:
        export = pool.submit(exporter.export, [])
        collector.stdout.readline()
        if (child := os.fork()) == 0:
            os._exit(0)
        tell("outcome", {"export": export.result().name, "child": os.waitpid(child, 0)[1]})
finally:
    collector.kill()
