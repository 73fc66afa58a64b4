# Qwen3-8B on KubeRay 1.7. Before you apply it, set your image's name and create the secret:
#   kubectl create secret generic paceline --from-literal=api-key=... \
#       --from-literal=redis-password=... --from-literal=hub-token=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: paceline
spec:
  # A new image starts a second cluster. The old one has this long to finish its streams.
  upgradeStrategy: {type: NewCluster}
  rayClusterDeletionDelaySeconds: 600
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: paceline
        import_path: paceline.app:build
        args:
          model: Qwen/Qwen3-8B
          max_model_len: 32768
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
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    # When Serve cannot place a replica, Ray's autoscaler adds a pod to the group with that label.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
      securityContext: &confined
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    gcsFaultToleranceOptions:
      redisAddress: paceline-redis:6379
      redisPassword:
        valueFrom: {secretKeyRef: {name: paceline, key: redis-password}}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: &labelled
          labels: {paceline/part: ray}
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          volumes: &volumes
            - name: models
              persistentVolumeClaim: {claimName: paceline-models}
          containers:
            - name: ray
              image: &image paceline:0.1.0
              env: &environment
                - name: PACELINE_API_KEY
                  valueFrom: {secretKeyRef: {name: paceline, key: api-key}}
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: paceline, key: hub-token, optional: true}}
                - name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS
                  value: "1"
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH  # Answers /health at once.
                  value: paceline.deployments.probes:middlewares
              securityContext: *confined
              volumeMounts: &mounts [{name: models, mountPath: /models}]
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              readinessProbe:
                httpGet: {path: /api/gcs_healthz, port: 8265}
                timeoutSeconds: 5
              livenessProbe:
                httpGet: {path: /api/gcs_healthz, port: 8265}
                initialDelaySeconds: 30
                timeoutSeconds: 5
                failureThreshold: 12
    workerGroupSpecs:
      - groupName: targets
        labels: {pool: targets}
        replicas: 2
        minReplicas: 2
        maxReplicas: 17  # One more than Serve's, for a rollout.
        template:
          metadata: *labelled
          spec:
            securityContext: *user
            terminationGracePeriodSeconds: 260
            volumes: *volumes
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: *image
                env: *environment
                securityContext: *confined
                volumeMounts: *mounts
                resources:
                  requests: {cpu: "6", memory: 48Gi}
                  limits: {memory: 48Gi, nvidia.com/gpu: "1"}
                ports: &ports [{name: serve, containerPort: 8000}]
                readinessProbe: &ready
                  httpGet: {path: /health, port: 8000}
                  periodSeconds: 5
                  timeoutSeconds: 3
                livenessProbe: &alive  # Not /live, which would fail here when another pod does.
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  initialDelaySeconds: 30
                  timeoutSeconds: 5
                  failureThreshold: 60  # Long enough for the head to restart.
                lifecycle: &drain  # On eviction, Serve moves the pod's replicas and lets streams end.
                  preStop:
                    exec:
                      command:
                        - bash
                        - -c
                        - >-
                          ray drain-node --address "$RAY_ADDRESS" --reason DRAIN_NODE_REASON_PREEMPTION
                          --reason-message evicted --deadline-remaining-seconds 240 && sleep 240
      - groupName: drafters
        labels: {pool: drafters}
        replicas: 1
        minReplicas: 1
        maxReplicas: 5
        template:
          metadata: *labelled
          spec:
            securityContext: *user
            terminationGracePeriodSeconds: 260
            volumes: *volumes
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: *image
                env: *environment
                securityContext: *confined
                volumeMounts: *mounts
                resources:
                  requests: {cpu: "4", memory: 16Gi}
                  limits: {memory: 16Gi, nvidia.com/gpu: "1"}
                ports: *ports
                readinessProbe: *ready
                livenessProbe: *alive
                lifecycle: *drain
      - groupName: ingress
        labels: {pool: ingress}
        replicas: 2
        minReplicas: 2
        maxReplicas: 9
        template:
          metadata: *labelled
          spec:
            securityContext: *user
            terminationGracePeriodSeconds: 260
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                env: *environment
                securityContext: *confined
                volumeMounts: *mounts
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {memory: 4Gi}
                ports: *ports
                readinessProbe: *ready
                livenessProbe: *alive
                lifecycle: *drain
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: paceline-models
spec:
  accessModes: [ReadWriteMany]  # The head downloads each model once, for every pod.
  resources:
    requests: {storage: 200Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: paceline-targets
spec:
  minAvailable: 1  # For an operator's pods, Kubernetes allows only an integer here.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {paceline/part: ray, ray.io/group: targets}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: paceline-ingress
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {paceline/part: ray, ray.io/group: ingress}
---
# Traffic between targets and drafters is not encrypted, so only Paceline's pods may reach those
# ports. Port 8000 is open to all, and the dashboard to the KubeRay operator.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline
spec:
  podSelector:
    matchLabels: {paceline/part: ray}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
    - from:
        - podSelector:
            matchLabels: {paceline/part: ray}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
---
# Redis keeps Ray's state while the head restarts, so that the workers go on serving.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: paceline-redis
spec:
  selector:
    matchLabels: {paceline/part: redis}
  template:
    metadata:
      labels: {paceline/part: redis}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.2
          args: [--requirepass, $(PASSWORD), --save, ""]
          env:
            - name: PASSWORD
              valueFrom: {secretKeyRef: {name: paceline, key: redis-password}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          readinessProbe:
            tcpSocket: {port: 6379}
---
apiVersion: v1
kind: Service
metadata:
  name: paceline-redis
spec:
  selector: {paceline/part: redis}
  ports: [{port: 6379}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline-redis
spec:
  podSelector:
    matchLabels: {paceline/part: redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {paceline/part: ray}
      ports: [{port: 6379}]
