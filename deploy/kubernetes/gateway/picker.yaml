# The Inference Extension's endpoint picker, which the Gateway asks where each request should go.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: picker
spec:
  selector:
    matchLabels: {app: picker}
  template:
    metadata:
      labels: {app: picker}
    spec:
      serviceAccountName: picker
      terminationGracePeriodSeconds: 135 # as the server's: replies stream through it
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: picker
          image: epp
          args:
            - --pool-name=loramux
            - --pool-namespace=$(NAMESPACE)
            - --config-file=/etc/picker/scorers.yaml
            - --grpc-port=9002
            - --grpc-health-port=9003
            - --tracing=false
            - --enable-pprof=false
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: grpc, containerPort: 9002}
          readinessProbe:
            grpc: {port: 9003, service: readiness}
          livenessProbe:
            grpc: {port: 9003, service: liveness}
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scorers, mountPath: /etc/picker}
      volumes:
        - name: scorers
          configMap: {name: picker}
---
apiVersion: v1
kind: Service
metadata:
  name: picker
spec:
  selector: {app: picker}
  ports:
    - {name: grpc, port: 9002, targetPort: grpc, appProtocol: http2}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: picker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.x-k8s.io] # watched wherever their definitions are installed
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: picker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: picker}
subjects:
  - {kind: ServiceAccount, name: picker}
