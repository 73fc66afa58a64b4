groups:
  - name: paceline
    rules:
      - alert: PacelineDown
        expr: >-
          up{job="paceline"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The API does not answer.
      - alert: PacelineHasNoRouter
        expr: >-
          paceline_replicas{role="router"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Plans are no longer revised, and most metrics are missing.
      - alert: PacelineHasNoTarget
        expr: >-
          paceline_replicas{role="target"} == 0 and ignoring (role) paceline_replicas{role="router"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Requests are waiting for a target.
      - alert: PacelineAcceptanceCollapsed
        expr: >-
          sum by (job) (rate(paceline_spec_decode_num_accepted_tokens_total[15m]))
          / sum by (job) (rate(paceline_spec_decode_num_drafts_total[15m])) < 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Drafts are hardly ever accepted. Check the drafter with paceline inspect.
      - alert: PacelineDraftsAreLate
        expr: >-
          sum by (job) (rate(paceline_draft_deadlines_missed_total[5m]))
          / sum by (job) (rate(paceline_rounds_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Targets go on without their drafts. Add drafters, or check the link.
      - alert: PacelineRequestsFail
        expr: >-
          sum by (job) (rate(paceline_request_success_total{finished_reason=~"error|rejected"}[5m]))
          / sum by (job) (rate(paceline_request_success_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests fail or are turned away.
      - alert: PacelineTargetsAreLost
        expr: >-
          sum by (job) (increase(paceline_failovers_total[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Streams keep moving between targets.
      - alert: PacelineFirstTokenIsSlow
        expr: >-
          histogram_quantile(0.95,
          sum by (job, le) (rate(paceline_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 5 s. Raise the targets' max_replicas.
      - alert: PacelineCacheIsFull
        expr: >-
          sum by (job) (rate(paceline_num_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are computed twice for lack of cache. Add targets, or lower max_num_seqs.
      - alert: PacelineKeysAreStale
        expr: >-
          max by (job) (paceline_api_keys_stale) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The file of API keys cannot be used, so the old keys still hold. The log says why.
