apiVersion: 1
providers:
  - name: loramux
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
