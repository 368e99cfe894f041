global:
  scrape_interval: 5s # also in grafana/datasources/prometheus.yaml
scrape_configs:
  - job_name: loramux
    authorization:
      credentials_file: /tmp/loramux-key # start.sh writes this and the next file
    file_sd_configs:
      - files: [/tmp/loramux-targets.json]
    metric_relabel_configs:
      - source_labels: [__name__]
        regex: "vllm:.*" # the gateway's copies, one of which is a new series whenever an adapter moves
        action: drop
