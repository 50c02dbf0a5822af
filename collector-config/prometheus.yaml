global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yaml

scrape_configs:
  - job_name: torch-otel
    honor_labels: true
    static_configs:
      - targets: ["collector:8889"]
