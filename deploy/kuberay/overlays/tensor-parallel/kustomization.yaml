# Qwen3.6-27B with each target on two H100s, and drafters on L4s.
resources: [../../base]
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
                model: Qwen/Qwen3.6-27B
                drafter: z-lab/Qwen3.6-27B-DFlash
                max_model_len: 65536
                tensor_parallel_size: 2
                target_gpus: 1
                drafter_gpus: 1
                target_nodes: pool=targets
                drafter_nodes: pool=drafters
                ingress_nodes: pool=ingress
              deployments:
                - name: Target
                  autoscaling_config:
                    min_replicas: 2
                    max_replicas: 16
                    upscale_delay_s: 5
                    downscale_delay_s: 300
                    metrics_interval_s: 2
                    look_back_period_s: 6
                    policy: {policy_function: "paceline.deployments.scaling:by_load"}
                - name: Drafter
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
        value: {requests: {cpu: "12", memory: 128Gi}, limits: {memory: 128Gi, nvidia.com/gpu: "2"}}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/nodeSelector
        value: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/nodeSelector
        value: {nvidia.com/gpu.product: NVIDIA-L4}
