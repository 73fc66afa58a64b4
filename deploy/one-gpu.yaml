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
        max_surge_percent: 0  # With no GPU to spare, a change stops the old replica first.
controller_options:  # Serve's proxy then answers /health and /live at once, whatever the load.
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: paceline.deployments.probes:middlewares
