# An agent on every node, one gateway, and `torch-otel serve`. First push an image made from
# serve.Dockerfile, and make the token and the ConfigMap, from collector-config/:
#   kubectl create secret generic torch-otel --from-literal=token="$(openssl rand -hex 16)"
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
            - {name: SERVE_ENDPOINT, value: "http://torch-otel-serve:4319"}
            - {name: TORCH_OTEL_SERVE_TOKEN, valueFrom: {secretKeyRef: {name: torch-otel, key: token}}}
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
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: torch-otel-serve
spec:
  serviceName: torch-otel-serve
  replicas: 1 # for more, lay balanced.yaml over the gateway's configuration
  selector:
    matchLabels: {app: torch-otel-serve}
  template:
    metadata:
      labels: {app: torch-otel-serve}
    spec:
      containers:
        - name: serve
          image: torch-otel-serve:0.2.0
          args: [--grpc-port, "4320"]
          env:
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://torch-otel-gateway:4317"}
            - {name: TORCH_OTEL_SERVE_TOKEN, valueFrom: {secretKeyRef: {name: torch-otel, key: token}}}
          readinessProbe:
            httpGet: {path: /healthz, port: 4319}
          resources:
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
  volumeClaimTemplates:
    - metadata: {name: runs}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 60Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: torch-otel-serve
spec:
  clusterIP: None
  selector: {app: torch-otel-serve}
  ports:
    - {name: http, port: 4319}
    - {name: grpc, port: 4320}
