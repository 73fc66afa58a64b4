# Qwen3.6-27B with each target on two H100s, and drafters on L4s.
# Ray sets the accelerator-type label on each node by itself.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: paceline
    import_path: paceline.app:build
    args:
      model: Qwen/Qwen3.6-27B
      drafter: z-lab/Qwen3.6-27B-DFlash
      max_model_len: 65536
      tensor_parallel_size: 2
      target_gpus: 1
      target_nodes: ray.io/accelerator-type=H100
      drafter_gpus: 1
      drafter_nodes: ray.io/accelerator-type=L4
    deployments:
      - name: Target
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          upscale_delay_s: 5
          downscale_delay_s: 300
          metrics_interval_s: 2
          look_back_period_s: 6
          policy: {policy_function: "paceline.deployments.scaling:by_load"}
      - name: Drafter
        autoscaling_config:
          min_replicas: 1
          max_replicas: 2
          upscale_delay_s: 5
          downscale_delay_s: 300
          metrics_interval_s: 2
          look_back_period_s: 6
          policy: {policy_function: "paceline.deployments.scaling:by_load"}
controller_options:  # Serve's proxy then answers /health and /live at once, whatever the load.
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: paceline.deployments.probes:middlewares
