rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: Only the job whose drafts stop being accepted is reported
    interval: 1m
    input_series:
      - {series: 'paceline_spec_decode_num_drafts_total{job="good"}', values: 0+100x60}
      - {series: 'paceline_spec_decode_num_accepted_tokens_total{job="good"}', values: 0+150x60}
      - {series: 'paceline_spec_decode_num_drafts_total{job="bad"}', values: 0+100x60}
      - {series: 'paceline_spec_decode_num_accepted_tokens_total{job="bad"}', values: 0+150x20 3001+1x39}
    alert_rule_test:
      - {eval_time: 20m, alertname: PacelineAcceptanceCollapsed}
      - eval_time: 55m
        alertname: PacelineAcceptanceCollapsed
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations:
              summary: Drafts are hardly ever accepted. Check the drafter with paceline inspect.
