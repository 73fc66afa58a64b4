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
