# For `promtool test rules`. Each alert has one series that must raise it and one that must not.
rule_files: [../../deploy/compose/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="onnxserve", instance="a"}', values: 0x30}
      - {series: 'up{job="onnxserve", instance="b"}', values: 1x30}
      - {series: 'onnxserve_requests_total{model="faulty", outcome="success"}', values: 0+98x30}
      - {series: 'onnxserve_requests_total{model="faulty", outcome="error"}', values: 0+2x30}
      - {series: 'onnxserve_requests_total{model="busy", outcome="success"}', values: 0+94x30}
      - {series: 'onnxserve_requests_total{model="busy", outcome="overloaded"}', values: 0+3x30}
      - {series: 'onnxserve_requests_total{model="busy", outcome="deadline"}', values: 0+3x30}
      - {series: 'onnxserve_requests_total{model="fine", outcome="invalid"}', values: 0+500x30}
      - {series: 'onnxserve_requests_total{model="fine", outcome="error"}', values: 0+1x30}
      - {series: 'onnxserve_requests_total{model="fine", outcome="deadline"}', values: 0+1x30}
      - {series: 'onnxserve_queue_duration_seconds_bucket{model="busy", le="1"}', values: 0+95x30}
      - {series: 'onnxserve_queue_duration_seconds_bucket{model="busy", le="5"}', values: 0+100x30}
      - {series: 'onnxserve_queue_duration_seconds_bucket{model="busy", le="+Inf"}', values: 0+100x30}
      - {series: 'onnxserve_queue_duration_seconds_bucket{model="fine", le="1"}', values: 0+100x30}
      - {series: 'onnxserve_queue_duration_seconds_bucket{model="fine", le="+Inf"}', values: 0+100x30}
      - {series: 'onnxserve_model_state{model="faulty", version="2", state="failed"}', values: 1x30}
      - {series: 'onnxserve_model_state{model="fine", version="1", state="failed"}', values: 0x30}
      - {series: 'onnxserve_model_state{model="fine", version="1", state="ready"}', values: 1x30}
      - {series: 'onnxserve_model_update{model="junk", version="1", state="failed"}', values: 0x25 1x5}
      - {series: 'onnxserve_model_update{model="half", version="1", state="waiting"}', values: 1x30}
      - {series: 'onnxserve_model_update{model="fine", version="1", state="failed"}', values: 0x30}
      - {series: 'onnxserve_model_update{model="fine", version="1", state="waiting"}', values: 0x25 1x5}
      - {series: 'onnxserve_model_removed{model="gone"}', values: 0x25 1x70}
      - {series: 'onnxserve_model_removed{model="fine"}', values: 0x20 1x3 0x7}
      - {series: 'onnxserve_sources_unusable{instance="a"}', values: 0x20 2x10}
      - {series: 'onnxserve_sources_unusable{instance="b"}', values: 0x28 1x2}
      - {series: 'onnxserve_credentials_unusable{instance="a", kind="tls"}', values: 1x30}
      - {series: 'onnxserve_credentials_unusable{instance="b", kind="tls"}', values: 0x28 1x2}
      - {series: 'onnxserve_dropped_log_lines_total{instance="a"}', values: 0x25 9x5}
      - {series: 'onnxserve_dropped_log_lines_total{instance="b"}', values: 0x5 9x25}
      - {series: 'onnxserve_payload_lines_total{instance="a", outcome="backlog"}', values: 0x25 9x5}
      - {series: 'onnxserve_payload_lines_total{instance="b", outcome="too_large"}', values: 0x25 9x5}
      - {series: 'onnxserve_worker_restarts_total{instance="a", cause="first"}', values: _x25 1x5}
      - {series: 'onnxserve_worker_restarts_total{instance="a", cause="again"}', values: 1x25 2x5}
      - {series: 'onnxserve_worker_restarts_total{instance="a", cause="long ago"}', values: 1x30}
      - {series: 'onnxserve_model_process_restarts_total{instance="a", cause="first", model="apart"}', values: _x25 1x5}
      - {series: 'onnxserve_model_process_restarts_total{instance="a", cause="long ago", model="apart"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname, instance, model, cause) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {value: 1, labels: '{alertname="OnnxserveDown", instance="a"}'}
          - {value: 1, labels: '{alertname="OnnxserveErrors", model="faulty"}'}
          - {value: 1, labels: '{alertname="OnnxserveOverloaded", model="busy"}'}
          - {value: 1, labels: '{alertname="OnnxserveSlowQueue", model="busy"}'}
          - {value: 1, labels: '{alertname="OnnxserveModelFailed", model="faulty"}'}
          - {value: 1, labels: '{alertname="OnnxserveWorkerRestarted", instance="a", cause="first"}'}
          - {value: 1, labels: '{alertname="OnnxserveWorkerRestarted", instance="a", cause="again"}'}
          - {value: 1, labels: '{alertname="OnnxserveModelProcessRestarted", instance="a", cause="first", model="apart"}'}
          - {value: 1, labels: '{alertname="OnnxserveUpdateFailed", model="junk"}'}
          - {value: 1, labels: '{alertname="OnnxserveUpdateWaiting", model="half"}'}
          - {value: 1, labels: '{alertname="OnnxserveModelRemoved", model="gone"}'}
          - {value: 1, labels: '{alertname="OnnxserveSourcesUnusable", instance="a"}'}
          - {value: 1, labels: '{alertname="OnnxserveCredentialsUnusable", instance="a"}'}
          - {value: 1, labels: '{alertname="OnnxserveLogLinesDropped", instance="a"}'}
          - {value: 1, labels: '{alertname="OnnxservePayloadLinesDropped", instance="a"}'}
      - expr: ALERTS{alertname="OnnxserveModelRemoved"}
        eval_time: 90m
        exp_samples: []
