# An agent on every node, and one gateway. First make the ConfigMap, from collector-config/:
#   kubectl create configmap torch-otel --from-file=collector.yaml \
#     --from-file=scale/agent.yaml --from-file=scale/gateway.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: torch-otel-agent
spec:
  selector:
    matchLabels: {app: torch-otel-agent}
  template:
    metadata:
      labels: {app: torch-otel-agent}
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: collector
          image: otel/opentelemetry-collector-contrib:0.165.0
          args: [--config, /config/agent.yaml]
          env:
            - {name: OTLP_GRPC_ADDRESS, value: "0.0.0.0:4317"}
            - {name: GATEWAY_ENDPOINT, value: "torch-otel-gateway:4317"}
          resources:
            limits: {memory: 768Mi}
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - {name: config, configMap: {name: torch-otel}}
---
apiVersion: v1
kind: Service
metadata:
  name: torch-otel-agent
spec:
  internalTrafficPolicy: Local # a rank reaches the agent on its own node
  selector: {app: torch-otel-agent}
  ports:
    - {name: otlp, port: 4317}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: torch-otel-gateway
spec:
  replicas: 1
  selector:
    matchLabels: {app: torch-otel-gateway}
  template:
    metadata:
      labels: {app: torch-otel-gateway}
    spec:
      containers:
        - name: collector
          image: otel/opentelemetry-collector-contrib:0.165.0
          args: [--config, /config/collector.yaml, --config, /config/gateway.yaml]
          env:
            - {name: OTLP_GRPC_ADDRESS, value: "0.0.0.0:4317"}
            - {name: METRICS_ADDRESS, value: "0.0.0.0:8889"}
            - {name: JAEGER_ENDPOINT, value: "jaeger:4317"}
            - {name: MEMORY_LIMIT_MIB, value: "6144"}
          resources:
            limits: {memory: 8Gi}
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - {name: config, configMap: {name: torch-otel}}
---
apiVersion: v1
kind: Service
metadata:
  name: torch-otel-gateway
spec:
  selector: {app: torch-otel-gateway}
  ports:
    - {name: otlp, port: 4317}
    - {name: metrics, port: 8889}
