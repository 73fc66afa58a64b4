# One address gives the whole cluster. Scrape the service, not each pod, or every series is repeated.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: paceline
    scrape_interval: 15s
    # authorization: {credentials_file: /etc/prometheus/paceline-api-key}
    static_configs:
      - targets: ["127.0.0.1:8000"]
