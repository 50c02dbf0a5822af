# OTLP in. Traces go to Jaeger and to `torch-otel serve`, and Prometheus scrapes the metrics.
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
    send_batch_max_size: 1024

exporters:
  otlp_grpc/jaeger:
    endpoint: ${env:JAEGER_ENDPOINT:-127.0.0.1:14317}
    tls:
      insecure: true
    sending_queue: &queue
      sizer: bytes
      queue_size: 500000000
      batch: {min_size: 1000000, max_size: 3000000, flush_timeout: 1s} # gRPC takes 4 MiB
  otlp_http/serve:
    endpoint: ${env:SERVE_ENDPOINT:-http://127.0.0.1:4319}
    headers:
      Authorization: Bearer ${env:TORCH_OTEL_SERVE_TOKEN:-none}
    sending_queue: *queue
  # Findings are log events too. Put your own log backend's exporter here.
  debug:
  prometheus:
    endpoint: ${env:METRICS_ADDRESS:-127.0.0.1:8889}
    send_timestamps: true # so that what falls silent goes stale
    enable_open_metrics: true # for exemplars
    without_scope_info: true

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/jaeger, otlp_http/serve]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [prometheus]
    logs:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [debug]
