# An S3 server on one volume, for a cluster with no bucket of its own. It makes the bucket at the first write.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: bucket
spec:
  serviceName: bucket
  selector:
    matchLabels: {app: bucket}
  template:
    metadata:
      labels: {app: bucket}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: seaweedfs
          image: chrislusf/seaweedfs:4.18
          command:
            - weed
            - server
            - -dir=/data
            - -ip=127.0.0.1 # its other servers ask for no credentials
            - -ip.bind=127.0.0.1
            - -master.peers=none
            - -master.telemetry=false
            - -master.volumeSizeLimitMB=1024
            - -volume.max=0 # as many as the disk holds
            - -s3
            - -s3.ip.bind=0.0.0.0
            - -s3.port=8333
            - -s3.port.iceberg=0
          env:
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef: {name: bucket, key: id}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef: {name: bucket, key: secret}
          ports:
            - {name: s3, containerPort: 8333}
          readinessProbe:
            httpGet: {path: /status, port: s3}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: bucket
spec:
  selector: {app: bucket}
  ports:
    - {name: s3, port: 8333, targetPort: s3}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy # also closes the gRPC port that opens beside the S3 one
metadata:
  name: bucket
spec:
  podSelector:
    matchLabels: {app: bucket}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: loramux}
      ports:
        - port: s3
