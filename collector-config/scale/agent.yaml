# One on each node. Ranks export to it, and it keeps one connection to the gateway.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:OTLP_GRPC_ADDRESS:-127.0.0.1:4317}
      http:
        endpoint: ${env:OTLP_HTTP_ADDRESS:-127.0.0.1:4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:MEMORY_LIMIT_MIB:-512}

exporters:
  # With several gateways, give each node a fixed one: a rank's metrics must not alternate.
  otlp_grpc/gateway:
    endpoint: ${env:GATEWAY_ENDPOINT}
    tls:
      insecure: true
    sending_queue:
      sizer: bytes
      queue_size: 200000000
      batch: {min_size: 1000000, max_size: 3000000, flush_timeout: 1s} # gRPC takes 4 MiB

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/gateway]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/gateway]
