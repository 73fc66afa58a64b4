# Qwen3-8B on one node with four GPUs. One drafter serves two or three targets, depending on load.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: paceline
    import_path: paceline.app:build
    args:
      model: Qwen/Qwen3-8B
      max_model_len: 32768
      target_gpus: 1
      drafter_gpus: 1
    deployments:
      - name: Target
        max_surge_percent: 0  # With no GPU to spare, a change stops an old replica first.
        autoscaling_config:
          min_replicas: 2
          max_replicas: 3
          upscale_delay_s: 5
          downscale_delay_s: 300
          metrics_interval_s: 2
          look_back_period_s: 6
          policy: {policy_function: "paceline.deployments.scaling:by_load"}
      - name: Drafter
        num_replicas: 1
        max_surge_percent: 0
controller_options:  # Serve's proxy then answers /health and /live at once, whatever the load.
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: paceline.deployments.probes:middlewares
