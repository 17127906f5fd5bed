global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Each server is asked directly: through the balancer, scrapes would mix their counters.
  - job_name: onnxserve
    static_configs:
      - targets: ["onnxserve:8001", "replica-1:8001", "replica-2:8001", "replica-3:8001"]
