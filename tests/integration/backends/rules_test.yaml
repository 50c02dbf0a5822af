rule_files: [../../../collector-config/rules.yaml]
evaluation_interval: 1m

tests:
  - name: a stall names the rank in no collective, and waits longer when it is explained
    interval: 1m
    input_series:
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="0",host_name="n0"}', values: 1x40}
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="1",host_name="n1"}', values: 1x40}
      - {series: 'pytorch_rank_info{pytorch_run_id="b",pytorch_rank="0",host_name="n2"}', values: 1x40}
      - {series: 'pytorch_collective_active{pytorch_run_id="a",pytorch_rank="0"}', values: 1x40}
      - series: 'pytorch_stall_duration_seconds{pytorch_run_id="a",pytorch_rank="0",pytorch_stall_reason="none"}'
        values: 5+60x40
      - series: 'pytorch_stall_duration_seconds{pytorch_run_id="a",pytorch_rank="1",pytorch_stall_reason="none"}'
        values: 0+60x40
      - series: 'pytorch_stall_duration_seconds{pytorch_run_id="b",pytorch_rank="0",pytorch_stall_reason="checkpoint"}'
        values: 0+60x40
    alert_rule_test:
      - {eval_time: 2m, alertname: TorchJobStalled, exp_alerts: []}
      - eval_time: 20m
        alertname: TorchJobStalled
        exp_alerts:
          - &stalled
            exp_labels: {severity: critical, pytorch_run_id: a, pytorch_rank: "1", host_name: n1}
            exp_annotations: {summary: Run a is stalled. Start with rank 1 on n1.}
      - eval_time: 35m
        alertname: TorchJobStalled
        exp_alerts:
          - *stalled
          - exp_labels: {severity: critical, pytorch_run_id: b, pytorch_rank: "0", host_name: n2}
            exp_annotations: {summary: Run b is stalled. Start with rank 0 on n2.}

  - name: a rank that stops is silent, and one that exits is not
    interval: 1m
    input_series:
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="0",host_name="n0"}', values: 1x20}
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="1",host_name="n1"}', values: 1x5}
      - {series: 'pytorch_rank_info{pytorch_run_id="b",pytorch_rank="0",host_name="n2"}', values: 1x4 0}
    alert_rule_test:
      - {eval_time: 7m, alertname: TorchRankSilent, exp_alerts: []}
      - eval_time: 15m
        alertname: TorchRankSilent
        exp_alerts:
          - exp_labels: {severity: critical, pytorch_run_id: a, pytorch_rank: "1", host_name: n1}
            exp_annotations: {summary: "Rank 1 of run a, on n1, has sent nothing for three minutes."}

  - name: a straggler, a drop in throughput and dropped spans, beside a healthy run
    interval: 1m
    input_series:
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="0",host_name="n0"}', values: 1x60}
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="1",host_name="n1"}', values: 1x60}
      - {series: 'pytorch_rank_info{pytorch_run_id="b",pytorch_rank="0",host_name="n2"}', values: 1x60}
      - {series: 'pytorch_step_busy_duration_seconds{pytorch_run_id="a",pytorch_rank="0"}', values: 0.1x60}
      - {series: 'pytorch_step_busy_duration_seconds{pytorch_run_id="a",pytorch_rank="1"}', values: 0.104x30 0.2x30}
      - {series: 'pytorch_step_busy_duration_seconds{pytorch_run_id="b",pytorch_rank="0"}', values: 9x60}
      - series: 'pytorch_job_items_total{pytorch_run_id="a",pytorch_rank="0",pytorch_step_item="tokens"}'
        values: 0+100x30 3050+50x30
      - series: 'pytorch_job_items_total{pytorch_run_id="b",pytorch_rank="0",pytorch_step_item="tokens"}'
        values: 0+100x60
      - series: 'torch_otel_dropped_total{pytorch_run_id="a",pytorch_rank="0",torch_otel_dropped_kind="spans"}'
        values: 0x40 5x20
    alert_rule_test:
      - {eval_time: 30m, alertname: TorchStraggler, exp_alerts: []}
      - {eval_time: 30m, alertname: TorchThroughputDrop, exp_alerts: []}
      - {eval_time: 30m, alertname: TorchTelemetryDropped, exp_alerts: []}
      - eval_time: 45m
        alertname: TorchStraggler
        exp_alerts:
          - exp_labels: {severity: warning, pytorch_run_id: a, pytorch_rank: "1", host_name: n1}
            exp_annotations: {summary: "Rank 1 of run a, on n1, is a straggler."}
      - eval_time: 45m
        alertname: TorchThroughputDrop
        exp_alerts:
          - exp_labels: {severity: warning, pytorch_run_id: a, pytorch_step_item: tokens, host_name: n1}
            exp_annotations:
              summary: Run a processes under 70% of its usual tokens a second. Its busiest rank is on n1.
      - eval_time: 45m
        alertname: TorchTelemetryDropped
        exp_alerts:
          - exp_labels: {severity: info, pytorch_run_id: a, torch_otel_dropped_kind: spans, host_name: n0}
            exp_annotations: {summary: Run a is dropping spans on n0.}

  - name: a heavier stage is no straggler, and a rank that is slower than its stage's others is
    interval: 1m
    input_series:
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="0",host_name="n0"}', values: 1x40}
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="1",host_name="n1"}', values: 1x40}
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="2",host_name="n2"}', values: 1x40}
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="3",host_name="n3"}', values: 1x40}
      - series: 'pytorch_step_busy_duration_seconds{pytorch_run_id="a",pytorch_rank="0",pytorch_pipeline_stage="0"}'
        values: 0.1x40
      - series: 'pytorch_step_busy_duration_seconds{pytorch_run_id="a",pytorch_rank="1",pytorch_pipeline_stage="0"}'
        values: 0.1x20 0.15x20
      - series: 'pytorch_step_busy_duration_seconds{pytorch_run_id="a",pytorch_rank="2",pytorch_pipeline_stage="1"}'
        values: 0.2x40
      - series: 'pytorch_step_busy_duration_seconds{pytorch_run_id="a",pytorch_rank="3",pytorch_pipeline_stage="1"}'
        values: 0.2x40
    alert_rule_test:
      - {eval_time: 15m, alertname: TorchStraggler, exp_alerts: []}
      - eval_time: 35m
        alertname: TorchStraggler
        exp_alerts:
          - exp_labels:
              {severity: warning, pytorch_run_id: a, pytorch_rank: "1", pytorch_pipeline_stage: "0", host_name: n1}
            exp_annotations: {summary: "Rank 1 of run a, on n1, is a straggler."}

  - name: low goodput names the activity that takes the time, and a long set-up is none
    interval: 1m
    input_series:
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="0",host_name="n0"}', values: 1x60}
      - {series: 'pytorch_rank_info{pytorch_run_id="b",pytorch_rank="0",host_name="n1"}', values: 1x60}
      - {series: 'pytorch_training_time_seconds_total{pytorch_run_id="a",pytorch_training_activity="compute"}', values: 0+15x60}
      - {series: 'pytorch_training_time_seconds_total{pytorch_run_id="a",pytorch_training_activity="checkpoint"}', values: 0+40x60}
      - {series: 'pytorch_training_time_seconds_total{pytorch_run_id="a",pytorch_training_activity="data"}', values: 0+5x60}
      - {series: 'pytorch_training_time_seconds_total{pytorch_run_id="b",pytorch_training_activity="compute"}', values: 0+50x60}
      - {series: 'pytorch_training_time_seconds_total{pytorch_run_id="b",pytorch_training_activity="data"}', values: 0+10x60}
      - {series: 'pytorch_training_time_seconds_total{pytorch_run_id="b",pytorch_training_activity="setup"}', values: 0x20 9000x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: TorchLowGoodput, exp_alerts: []}
      - eval_time: 45m
        alertname: TorchLowGoodput
        exp_alerts:
          - exp_labels: {severity: warning, pytorch_run_id: a, pytorch_training_activity: compute}
            exp_annotations: {summary: Run a spends 25% of its time on compute. The most of the rest is checkpoint.}

  - name: memory that keeps rising fills a host or a GPU, and one jump does not
    interval: 1m
    input_series:
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="0",host_name="n0"}', values: 1x60}
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="1",host_name="n0"}', values: 1x60}
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="2",host_name="n1"}', values: 1x60}
      - {series: 'pytorch_memory_limit_bytes{pytorch_run_id="a",pytorch_rank="0",pytorch_memory_kind="process"}', values: 700x60}
      - {series: 'pytorch_memory_limit_bytes{pytorch_run_id="a",pytorch_rank="2",pytorch_memory_kind="process"}', values: 700x60}
      - {series: 'pytorch_memory_usage_bytes{pytorch_run_id="a",pytorch_rank="0",pytorch_memory_kind="process"}', values: 10+1x60}
      - {series: 'pytorch_memory_usage_bytes{pytorch_run_id="a",pytorch_rank="1",pytorch_memory_kind="process"}', values: 10+1x60}
      - {series: 'pytorch_memory_usage_bytes{pytorch_run_id="a",pytorch_rank="2",pytorch_memory_kind="process"}', values: 10x35 600x25}
      - {series: 'pytorch_memory_limit_bytes{pytorch_run_id="a",pytorch_rank="2",pytorch_memory_kind="device_reserved"}', values: 80x60}
      - {series: 'pytorch_memory_usage_bytes{pytorch_run_id="a",pytorch_rank="2",pytorch_memory_kind="device_allocated"}', values: 5+1x60}
    alert_rule_test:
      - {eval_time: 15m, alertname: TorchMemoryGrowth, exp_alerts: []}
      - eval_time: 40m
        alertname: TorchMemoryGrowth
        exp_alerts:
          - exp_labels: {severity: warning, pytorch_run_id: a, host_name: n0}
            exp_annotations: {summary: "Host memory of run a, on n0, will be full within six hours."}
          - exp_labels: {severity: warning, pytorch_run_id: a, pytorch_rank: "2", host_name: n1}
            exp_annotations: {summary: "The GPU of rank 2 of run a, on n1, will be full within six hours."}
