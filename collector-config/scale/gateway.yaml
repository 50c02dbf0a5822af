# Laid over collector.yaml, for a large job:
#   otelcol-contrib --config collector.yaml --config scale/gateway.yaml
# Buckets are most of a rank's series. This merges them across a run's ranks, under the name
# pytorch.merged.*, and keeps each rank's own _sum and _count.
processors:
  transform/sums_only:
    metric_statements:
      - context: datapoint
        conditions:
          - metric.type == METRIC_DATA_TYPE_HISTOGRAM and IsMatch(metric.name, "^pytorch[.]")
        statements:
          - set(datapoint.explicit_bounds, [])
          - set(datapoint.bucket_counts, [datapoint.count])
  filter/histograms:
    metrics:
      metric:
        - type != METRIC_DATA_TYPE_HISTOGRAM or not IsMatch(name, "^pytorch[.]")
  # Running totals from different moments can't be added up, but their increases can.
  cumulativetodelta:
    initial_value: keep
    max_staleness: 1h
  transform/forget_rank:
    metric_statements:
      - context: resource
        statements:
          - keep_keys(resource.attributes, ["service.name", "service.namespace"])
          - set(resource.attributes["service.instance.id"], "${env:GATEWAY_NAME:-gateway}")
      - context: datapoint
        statements:
          - delete_key(datapoint.attributes, "pytorch.rank")
  batch/merge:
    timeout: 2s
  # One after another in one stream: the sum below drops a point that isn't newer than the last.
  transform/merge:
    metric_statements:
      - context: datapoint
        statements:
          - set(datapoint.start_time, Now())
          - set(datapoint.time, Now())
      - context: metric
        statements:
          - replace_pattern(metric.name, "^pytorch[.]", "pytorch.merged.")
  deltatocumulative:
    max_stale: 1h

service:
  pipelines:
    metrics:
      processors: [memory_limiter, transform/sums_only, batch]
    metrics/merged:
      receivers: [otlp]
      processors:
        - memory_limiter
        - filter/histograms
        - cumulativetodelta
        - transform/forget_rank
        - batch/merge
        - transform/merge
        - deltatocumulative
      exporters: [prometheus]
