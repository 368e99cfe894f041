# The picker sends no key, so the gauges that name adapters need none. Only pods that are trusted with them get in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: loramux
spec:
  podSelector:
    matchLabels: {app: loramux}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: picker}
        - namespaceSelector: # the Gateway's and Prometheus'
            matchLabels: {loramux/trusted: "true"}
      ports:
        - port: http
