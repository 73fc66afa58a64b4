# A laptop: SmolLM2-135M and its packaged drafter, on the CPU.
# Deploying again with other counts under `deployments` restarts nothing.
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
