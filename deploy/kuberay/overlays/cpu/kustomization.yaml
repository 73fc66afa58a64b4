# SmolLM2-135M without GPUs, to try the cluster out.
resources: [../../base]
images: [{name: paceline, newTag: 0.1.0-cpu}]
patches:
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/serveConfigV2
        value: |
          http_options: {host: 0.0.0.0, port: 8000}
          applications:
            - name: paceline
              import_path: paceline.app:build
              args:
                model: HuggingFaceTB/SmolLM2-135M-Instruct
                cpu_threads: 2
                kv_cache_memory_bytes: 1000000000
                target_gpus: 0
                drafter_gpus: 0
                target_nodes: pool=targets
                drafter_nodes: pool=drafters
                ingress_nodes: pool=ingress
              deployments:
                - name: Target
                  max_replicas_per_node: 1
                  autoscaling_config:
                    min_replicas: 2
                    max_replicas: 16
                    upscale_delay_s: 5
                    downscale_delay_s: 300
                    metrics_interval_s: 2
                    look_back_period_s: 6
                    policy: {policy_function: "paceline.deployments.scaling:by_load"}
                - name: Drafter
                  max_replicas_per_node: 1
                  autoscaling_config:
                    min_replicas: 1
                    max_replicas: 4
                    upscale_delay_s: 5
                    downscale_delay_s: 300
                    metrics_interval_s: 2
                    look_back_period_s: 6
                    policy: {policy_function: "paceline.deployments.scaling:by_load"}
                - name: Ingress
                  max_replicas_per_node: 1
                  autoscaling_config:
                    min_replicas: 2
                    max_replicas: 8
                    upscale_delay_s: 5
                    downscale_delay_s: 300
                    metrics_interval_s: 2
                    look_back_period_s: 6
                    policy: {policy_function: "paceline.deployments.scaling:by_load"}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value: {requests: {cpu: "2", memory: 4Gi}, limits: {memory: 4Gi}}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
        value: {requests: {cpu: "2", memory: 4Gi}, limits: {memory: 4Gi}}
