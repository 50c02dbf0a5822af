# docker compose -f collector-config/compose.yaml up -d
name: torch-otel

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config, /etc/torch-otel/collector.yaml]
    environment:
      OTLP_GRPC_ADDRESS: 0.0.0.0:4317
      OTLP_HTTP_ADDRESS: 0.0.0.0:4318
      METRICS_ADDRESS: 0.0.0.0:8889
      JAEGER_ENDPOINT: jaeger:4317
      SERVE_ENDPOINT: http://serve:4319
      TORCH_OTEL_SERVE_TOKEN: &token ${TORCH_OTEL_SERVE_TOKEN:-local} # every port is on loopback
    volumes:
      - ./collector.yaml:/etc/torch-otel/collector.yaml:ro
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    depends_on: [jaeger, serve]

  serve:
    build: {context: .., dockerfile: collector-config/serve.Dockerfile}
    environment:
      TORCH_OTEL_SERVE_TOKEN: *token
      OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4317
    volumes:
      - runs:/runs
    ports:
      - 127.0.0.1:4319:4319

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config, /etc/torch-otel/jaeger.yaml]
    environment:
      JAEGER_OTLP_ADDRESS: 0.0.0.0:4317
      JAEGER_UI_ADDRESS: 0.0.0.0:16686
    volumes:
      - ./jaeger.yaml:/etc/torch-otel/jaeger.yaml:ro
    ports:
      - 127.0.0.1:16686:16686

  prometheus:
    image: prom/prometheus:v2.42.0
    command: [--config.file=/etc/torch-otel/prometheus.yaml, --enable-feature=exemplar-storage]
    volumes:
      - ./prometheus.yaml:/etc/torch-otel/prometheus.yaml:ro
      - ./rules.yaml:/etc/torch-otel/rules.yaml:ro
    ports:
      - 127.0.0.1:9090:9090
    depends_on: [collector]

volumes:
  runs:
