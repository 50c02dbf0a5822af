# docker build -t torch-otel-serve -f collector-config/serve.Dockerfile .
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
COPY instrumentors /source/instrumentors
# Without torch, which only ranks need.
RUN pip install --no-cache-dir --no-deps /source \
 && pip install --no-cache-dir aiohttp jinja2 msgspec numpy opentelemetry-exporter-otlp rich webencodings wrapt
ENTRYPOINT ["torch-otel", "serve", "--host", "0.0.0.0", "--out", "/runs"]
