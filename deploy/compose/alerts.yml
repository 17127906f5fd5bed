groups:
  - name: onnxserve
    rules:
      - alert: OnnxserveDown
        expr: up{job="onnxserve"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"

      # Invalid requests are the caller's fault, so they do not count.
      - alert: OnnxserveErrors
        expr: >-
          sum by (model) (rate(onnxserve_requests_total{outcome="error"}[5m]))
          / sum by (model) (rate(onnxserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of requests to {{ $labels.model }} fail in the server"

      - alert: OnnxserveOverloaded
        expr: >-
          sum by (model) (rate(onnxserve_requests_total{outcome=~"overloaded|deadline"}[5m]))
          / sum by (model) (rate(onnxserve_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests to {{ $labels.model }} are refused for load or run out of time"

      - alert: OnnxserveSlowQueue
        expr: >-
          histogram_quantile(0.99, sum by (model, le) (rate(onnxserve_queue_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of requests to {{ $labels.model }} wait more than a second to run"

      - alert: OnnxserveModelFailed
        expr: max by (model, version) (onnxserve_model_state{state="failed"}) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Version {{ $labels.version }} of {{ $labels.model }} does not load"

      - alert: OnnxserveUpdateFailed
        expr: max by (model, version) (onnxserve_model_update{state="failed"}) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The new files of {{ $labels.model }} do not load, and version {{ $labels.version }} serves from its old ones until a restart"

      - alert: OnnxserveUpdateWaiting
        expr: max by (model, version) (onnxserve_model_update{state="waiting"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Only some of the new files of {{ $labels.model }} version {{ $labels.version }} have arrived"

      # It may have been meant, so this ends by itself after an hour.
      - alert: OnnxserveModelRemoved
        expr: max by (model) (onnxserve_model_removed == 1 unless onnxserve_model_removed offset 1h == 1)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The files of {{ $labels.model }} have disappeared, and it is no longer served"

      - alert: OnnxserveSourcesUnusable
        expr: onnxserve_sources_unusable > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read some of its models or settings, and serves on with what it last read"

      - alert: OnnxserveCredentialsUnusable
        expr: onnxserve_credentials_unusable == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its files for {{ $labels.kind }}, and keeps the last good ones"

      - alert: OnnxserveLogLinesDropped
        expr: increase(onnxserve_dropped_log_lines_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The log of {{ $labels.instance }} is not being read or cannot be written, and lines are lost"

      # A request that is too large for a line is no fault of the disk.
      - alert: OnnxservePayloadLinesDropped
        expr: sum by (instance) (increase(onnxserve_payload_lines_total{outcome=~"backlog|error"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The disk of the payload log of {{ $labels.instance }} is full or too slow, and lines are lost"

      # A cause's series begins at 1, which increase() does not see.
      - alert: OnnxserveWorkerRestarted
        expr: >-
          (increase(onnxserve_worker_restarts_total[15m]) > 0)
          or (onnxserve_worker_restarts_total unless onnxserve_worker_restarts_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.instance }} was replaced: {{ $labels.cause }}"

      - alert: OnnxserveModelProcessRestarted
        expr: >-
          (increase(onnxserve_model_process_restarts_total[15m]) > 0)
          or (onnxserve_model_process_restarts_total unless onnxserve_model_process_restarts_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "The process of {{ $labels.model }} on {{ $labels.instance }} ended: {{ $labels.cause }}"
