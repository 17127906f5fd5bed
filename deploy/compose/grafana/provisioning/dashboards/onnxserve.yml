apiVersion: 1
providers:
  - name: onnxserve
    type: file
    options:
      path: /etc/grafana/dashboards
