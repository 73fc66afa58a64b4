# Any one address reports the whole cluster. Scrape the service: scraping each pod would
# duplicate every series.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: paceline
    scrape_interval: 15s
    # authorization: {credentials_file: /etc/prometheus/paceline-api-key}
    static_configs:
      - targets: ["127.0.0.1:8000"]
