# Jaeger v2, with its traces in memory.
extensions:
  jaeger_storage:
    backends:
      memory_store:
        memory:
          max_traces: 100000
  jaeger_query:
    storage:
      traces: memory_store
    http:
      endpoint: ${env:JAEGER_UI_ADDRESS:-127.0.0.1:16686}
    grpc:
      endpoint: ${env:JAEGER_API_ADDRESS:-127.0.0.1:16685}

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:JAEGER_OTLP_ADDRESS:-127.0.0.1:14317}

exporters:
  jaeger_storage_exporter:
    trace_storage: memory_store

service:
  extensions: [jaeger_storage, jaeger_query]
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
