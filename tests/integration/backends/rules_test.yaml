rule_files: [../../../collector-config/rules.yaml]
evaluation_interval: 1m

tests:
  - name: a finding fires while it holds, and not once its judge has gone
    interval: 1m
    input_series:
      - series: 'pytorch_finding_active{job="team/a b",pytorch_run_id="a&b",pytorch_finding_kind="hang",pytorch_finding_cause="not_arrived",host_name="n1"}'
        values: 1x5
      - series: 'pytorch_finding_active{job="train",pytorch_run_id="c",pytorch_finding_kind="bottleneck",pytorch_finding_cause="input"}'
        values: 1x5 0x10
    alert_rule_test:
      - eval_time: 3m
        alertname: TorchJobStuck
        exp_alerts:
          - exp_labels:
              {severity: critical, job: team/a b, pytorch_run_id: a&b, pytorch_finding_kind: hang, pytorch_finding_cause: not_arrived, host_name: n1}
            exp_annotations:
              summary: Run a&b has a hang (not_arrived) on n1.
              link: http://localhost:16686/search?service=a+b&operation=finding%3A+hang&lookback=2d&tags=%7B%22pytorch.run.id%22%3A%22a%26b%22%7D
      - eval_time: 3m
        alertname: TorchJobSlow
        exp_alerts:
          - exp_labels: {severity: warning, job: train, pytorch_run_id: c, pytorch_finding_kind: bottleneck, pytorch_finding_cause: input}
            exp_annotations:
              summary: Run c has a bottleneck (input).
              link: http://localhost:16686/search?service=train&operation=finding%3A+bottleneck&lookback=2d&tags=%7B%22pytorch.run.id%22%3A%22c%22%7D
      - {eval_time: 7m, alertname: TorchJobSlow, exp_alerts: []}
      - {eval_time: 9m, alertname: TorchJobStuck, exp_alerts: []}

  - name: a silent server matters only while ranks run, and dropped spans name their host
    interval: 1m
    input_series:
      - {series: 'pytorch_rank_info{pytorch_run_id="a",pytorch_rank="0",host_name="n0"}', values: 1x30 0}
      - {series: 'torch_otel_serve_runs{host_name="judge"}', values: 1x15}
      - series: 'torch_otel_dropped_total{pytorch_run_id="a",pytorch_rank="0",torch_otel_dropped_kind="spans"}'
        values: 0x20 5x10
    alert_rule_test:
      - {eval_time: 15m, alertname: TorchNobodyIsJudging, exp_alerts: []}
      - {eval_time: 15m, alertname: TorchTelemetryDropped, exp_alerts: []}
      - eval_time: 25m
        alertname: TorchNobodyIsJudging
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Ranks are running, and torch-otel serve is silent, so no finding would fire."}
      - eval_time: 25m
        alertname: TorchTelemetryDropped
        exp_alerts:
          - exp_labels: {severity: info, pytorch_run_id: a, torch_otel_dropped_kind: spans, host_name: n0}
            exp_annotations: {summary: Run a is dropping spans on n0.}
      - {eval_time: 35m, alertname: TorchNobodyIsJudging, exp_alerts: []}
