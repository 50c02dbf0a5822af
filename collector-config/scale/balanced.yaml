# Laid over collector.yaml, for more ranks than one `torch-otel serve` can judge:
#   SERVE_INSTANCES='[serve-0:4320, serve-1:4320]' otelcol-contrib --config collector.yaml --config scale/balanced.yaml
# Start each with --grpc-port 4320. All of a run goes to one of them, from every gateway.
exporters:
  loadbalancing/serve:
    routing_key: attributes
    routing_attributes: [pytorch.run.id]
    resolver:
      static:
        hostnames: ${env:SERVE_INSTANCES}
    protocol:
      otlp:
        tls:
          insecure: true
        headers:
          Authorization: Bearer ${env:TORCH_OTEL_SERVE_TOKEN:-none}
        sending_queue:
          sizer: bytes
          queue_size: 200000000
          batch: {min_size: 1000000, max_size: 3000000, flush_timeout: 1s}

service:
  pipelines:
    traces:
      exporters: [otlp_grpc/jaeger, loadbalancing/serve]
