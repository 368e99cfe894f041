apiVersion: apps/v1
kind: Deployment
metadata:
  name: loramux
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # an update needs no spare GPU
  progressDeadlineSeconds: 2700 # the image's pull, and then the start-up probe
  selector:
    matchLabels: {app: loramux}
  template:
    metadata:
      labels: {app: loramux}
    spec:
      enableServiceLinks: false # or the Service below would set LORAMUX_PORT=tcp://…
      automountServiceAccountToken: false
      shareProcessNamespace: true # as process 1, the server would ignore SIGTERM while it downloads
      terminationGracePeriodSeconds: 135 # the preStop sleep, --drain-timeout and 5 more
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          image: loramux
          args:
            - serve
            - Qwen/Qwen2.5-7B-Instruct
            - --port=8000
            - --store=s3://adapters/store
            - --redis-url=redis://:$(REDIS_PASSWORD)@redis:6379
            - --host-adapter-memory=12GiB # counts against the memory limit
            - --drain-timeout=120
            - --log-format=json
          env:
            - name: LORAMUX_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: loramux, key: admin-key}
            - name: LORAMUX_API_KEY
              valueFrom:
                secretKeyRef: {name: loramux, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: loramux, key: hf-token, optional: true}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: redis, key: password}
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef: {name: bucket, key: id}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef: {name: bucket, key: secret}
            - {name: AWS_ENDPOINT, value: "http://bucket:8333"}
            - {name: AWS_ALLOW_HTTP, value: "true"}
            - {name: AWS_REGION, value: us-east-1}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: # half an hour to download, load and compile
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: # patient, as the server exits by itself when its engine fails
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # requests still arrive for a moment after the pod is told to stop
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /cache}
            - {name: kernels, mountPath: /kernels}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: kernels, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}} # for NCCL. What it uses counts against the limit
---
apiVersion: v1
kind: Service
metadata:
  name: loramux
spec:
  selector: {app: loramux}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: loramux
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: loramux}
