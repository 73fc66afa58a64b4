# Qwen3-4B on one GPU of 24 GB or more. The drafter runs inside the target's replica.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: paceline
    import_path: paceline.app:build
    args:
      model: Qwen/Qwen3-4B
      placement: colocated
      target_gpus: 1
    deployments:
      - name: Target
        num_replicas: 1
