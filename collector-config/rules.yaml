# The windows assume that ranks export at least once a minute, which is the SDK's default.
groups:
  - name: torch-otel
    rules:
      # 1 for each rank that is running, with its host.
      - record: rank:pytorch_running:host
        expr: |
          max by (pytorch_run_id, pytorch_rank, host_name) (last_over_time(pytorch_rank_info[2m]) == 1)

      # Seconds since each running rank made progress.
      - record: rank:pytorch_stall:seconds
        expr: |
          max by (pytorch_run_id, pytorch_rank) (last_over_time(pytorch_stall_duration_seconds[90s]))
          * on (pytorch_run_id, pytorch_rank) group_right () rank:pytorch_running:host

      # One stalled rank per run. A rank in no collective comes first, since the others wait for it.
      - record: run:pytorch_stall:seconds
        expr: |
          topk by (pytorch_run_id) (1,
            rank:pytorch_stall:seconds > 10
            unless on (pytorch_run_id, pytorch_rank) last_over_time(pytorch_collective_active[90s]) > 0
          )
          or on (pytorch_run_id) topk by (pytorch_run_id) (1, rank:pytorch_stall:seconds > 10)

      - alert: TorchJobStalled
        # Compilation, a checkpoint or a wait counter on any rank buys the run half an hour.
        expr: |
          run:pytorch_stall:seconds > 1800
          or (
            run:pytorch_stall:seconds > 180
            unless on (pytorch_run_id)
            last_over_time(pytorch_stall_duration_seconds{pytorch_stall_reason!="none"}[90s])
          )
        labels:
          severity: critical
        annotations:
          summary: >-
            Run {{ $labels.pytorch_run_id }} is stalled. Start with rank {{ $labels.pytorch_rank }}
            on {{ $labels.host_name }}.

      - alert: TorchRankSilent
        # A rank that exits says so with a 0. One that is killed or cut off just stops.
        expr: |
          max by (pytorch_run_id, pytorch_rank, host_name) (last_over_time(pytorch_rank_info[30m]) == 1)
          unless on (pytorch_run_id, pytorch_rank) count_over_time(pytorch_rank_info[3m])
        labels:
          severity: critical
        annotations:
          summary: >-
            Rank {{ $labels.pytorch_rank }} of run {{ $labels.pytorch_run_id }}, on
            {{ $labels.host_name }}, has sent nothing for three minutes.

      - record: rank:pytorch_busy:seconds
        expr: |
          topk by (pytorch_run_id, pytorch_rank) (1, last_over_time(pytorch_step_busy_duration_seconds[2m]))
          * on (pytorch_run_id, pytorch_rank) group_right (pytorch_pipeline_stage) rank:pytorch_running:host

      - alert: TorchStraggler
        # Against the lower quartile, so that one slow rank of two stands out. In a pipeline, of its stage.
        expr: |
          topk by (pytorch_run_id) (3,
            rank:pytorch_busy:seconds > on (pytorch_run_id, pytorch_pipeline_stage) group_left ()
            1.1 * quantile by (pytorch_run_id, pytorch_pipeline_stage) (0.25, rank:pytorch_busy:seconds) + 0.005
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Rank {{ $labels.pytorch_rank }} of run {{ $labels.pytorch_run_id }}, on
            {{ $labels.host_name }}, is a straggler.

      # Ranks that share a batch count it once.
      - record: run:pytorch_step_items:rate5m
        expr: |
          sum by (pytorch_run_id, pytorch_step_item) (rate(pytorch_job_items_total{pytorch_step_mode=""}[5m]))

      - alert: TorchThroughputDrop
        # The host is that of the busiest rank, the likeliest cause.
        expr: |
          (
            run:pytorch_step_items:rate5m
            / avg_over_time(run:pytorch_step_items:rate5m[1h] offset 10m) < 0.7
          )
          * on (pytorch_run_id) group_left (host_name) (
            topk by (pytorch_run_id) (1, rank:pytorch_busy:seconds)
            or on (pytorch_run_id) topk by (pytorch_run_id) (1, rank:pytorch_running:host)
          ) ^ 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Run {{ $labels.pytorch_run_id }} processes under 70% of its usual
            {{ $labels.pytorch_step_item }} a second. Its busiest rank is on {{ $labels.host_name }}.

      - record: run:pytorch_training_time:share30m
        expr: |
          sum by (pytorch_run_id, pytorch_training_activity) (
            increase(pytorch_training_time_seconds_total{pytorch_training_activity!="setup"}[30m])
          )
          / on (pytorch_run_id) group_left () sum by (pytorch_run_id) (
            increase(pytorch_training_time_seconds_total{pytorch_training_activity!="setup"}[30m])
          )

      - alert: TorchLowGoodput
        expr: |
          run:pytorch_training_time:share30m{pytorch_training_activity="compute"} < 0.5
          and on (pytorch_run_id) rank:pytorch_running:host
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Run {{ $labels.pytorch_run_id }} spends {{ $value | humanizePercentage }} of its time on compute.
            {{ with printf "topk(1, run:pytorch_training_time:share30m{pytorch_run_id=%q,pytorch_training_activity!='compute'})" $labels.pytorch_run_id | query -}}
            The most of the rest is {{ . | first | label "pytorch_training_activity" }}.
            {{- end }}

      # The ranks of a host share its memory, and each has a GPU of its own.
      - record: host:pytorch_memory_free:bytes
        expr: |
          min by (pytorch_run_id, host_name) (
            pytorch_memory_limit_bytes{pytorch_memory_kind=~"process|container"}
            * on (pytorch_run_id, pytorch_rank) group_left (host_name) rank:pytorch_running:host
          )
          - sum by (pytorch_run_id, host_name) (
            pytorch_memory_usage_bytes{pytorch_memory_kind="process"}
            * on (pytorch_run_id, pytorch_rank) group_left (host_name) rank:pytorch_running:host
          )
          or min by (pytorch_run_id, pytorch_rank, host_name) (
            (
              pytorch_memory_limit_bytes{pytorch_memory_kind="device_reserved"}
              - ignoring (pytorch_memory_kind) pytorch_memory_usage_bytes{pytorch_memory_kind="device_allocated"}
            )
            * on (pytorch_run_id, pytorch_rank) group_left (host_name) rank:pytorch_running:host
          )

      - alert: TorchMemoryGrowth
        # Each of three windows must show it, so that one jump, as at start-up, isn't a leak.
        expr: |
          predict_linear(host:pytorch_memory_free:bytes[10m], 6 * 3600) < 0
          and host:pytorch_memory_free:bytes + 6 * 3600 * deriv(host:pytorch_memory_free:bytes[10m] offset 10m) < 0
          and host:pytorch_memory_free:bytes + 6 * 3600 * deriv(host:pytorch_memory_free:bytes[10m] offset 20m) < 0
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ if $labels.pytorch_rank }}The GPU of rank {{ $labels.pytorch_rank }}{{ else }}Host memory{{ end }}
            of run {{ $labels.pytorch_run_id }}, on {{ $labels.host_name }}, will be full within six hours.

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
