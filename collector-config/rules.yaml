# `torch-otel serve` and `torch-otel run` judge the jobs. These rules only pass their findings on.
groups:
  - name: torch-otel
    rules:
      - record: finding:pytorch_active:max
        expr: |
          max by (job, pytorch_run_id, pytorch_finding_kind, pytorch_finding_cause, host_name) (
            last_over_time(pytorch_finding_active[2m])
          )

      - alert: TorchJobStuck
        expr: finding:pytorch_active:max{pytorch_finding_kind!~"straggler|bottleneck"} == 1
        labels:
          severity: critical
        annotations: &finding
          summary: >-
            Run {{ $labels.pytorch_run_id }} has a {{ $labels.pytorch_finding_kind }}
            ({{ $labels.pytorch_finding_cause }}){{ with $labels.host_name }} on {{ . }}{{ end }}.
          # Put your own Jaeger's address here.
          link: >-
            http://localhost:16686/search?service={{ $labels.job | reReplaceAll ".*/" "" | urlquery
            }}&operation={{ printf "finding: %s" $labels.pytorch_finding_kind | urlquery
            }}&lookback=2d&tags={{ printf `{"pytorch.run.id":%q}` $labels.pytorch_run_id | urlquery }}

      - alert: TorchJobSlow
        expr: finding:pytorch_active:max{pytorch_finding_kind=~"straggler|bottleneck"} == 1
        labels:
          severity: warning
        annotations: *finding

      # 1 for each rank that is running, with its host. Ranks export at least once a minute.
      - record: rank:pytorch_running:host
        expr: |
          max by (pytorch_run_id, pytorch_rank, host_name) (last_over_time(pytorch_rank_info[2m]) == 1)

      - alert: TorchNobodyIsJudging
        expr: |
          count(rank:pytorch_running:host)
          unless on () (last_over_time(torch_otel_serve_runs[2m]) or last_over_time(pytorch_run_goodput_ratio[2m]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Ranks are running, and torch-otel serve is silent, so no finding would fire.

      - alert: TorchTelemetryDropped
        expr: |
          sum by (pytorch_run_id, host_name, torch_otel_dropped_kind) (
            increase(torch_otel_dropped_total{torch_otel_dropped_kind=~"spans|records|metric_exports"}[10m])
            * on (pytorch_run_id, pytorch_rank) group_left (host_name)
            topk by (pytorch_run_id, pytorch_rank) (1, rank:pytorch_running:host)
          ) > 0
        labels:
          severity: info
        annotations:
          summary: >-
            Run {{ $labels.pytorch_run_id }} is dropping {{ $labels.torch_otel_dropped_kind }} on
            {{ $labels.host_name }}.
