# OTLP in. Traces go to Jaeger, and Prometheus scrapes the metrics.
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
    limit_mib: ${env:MEMORY_LIMIT_MIB:-2048}
  batch:
    timeout: 1s
    send_batch_size: 1024
    send_batch_max_size: 1024 # keeps a request under gRPC's 4 MiB

exporters:
  otlp_grpc/jaeger:
    endpoint: ${env:JAEGER_ENDPOINT:-127.0.0.1:14317}
    tls:
      insecure: true
  prometheus:
    endpoint: ${env:METRICS_ADDRESS:-127.0.0.1:8889}
    send_timestamps: true # the alert rules tell a silent rank by the age of its last point
    without_scope_info: true

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp_grpc/jaeger]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [prometheus]
