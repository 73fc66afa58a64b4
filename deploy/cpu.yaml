# SmolLM2-135M and its packaged drafter on a CPU, such as a laptop's.
# You can change the replica counts and deploy again without restarting running replicas.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: paceline
    import_path: paceline.app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      target_gpus: 0
      drafter_gpus: 0
    deployments:
      - name: Target
        num_replicas: 1
      - name: Drafter
        num_replicas: 1
controller_options:  # Serve's proxy then answers /health and /live at once, whatever the load.
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: paceline.deployments.probes:middlewares
