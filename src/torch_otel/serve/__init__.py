"""`torch-otel serve`: the engine behind an OTLP port.

    web        HTTP and gRPC: limits, the token, and answers as OTLP specifies them
    requests   an export request's bytes, as spans
    store      all the runs: their limits, their expiry, and when each is judged
    served     one run: its folder, its verdict and its findings

One thread does all that is below `web`, so none of that has a lock.
"""
