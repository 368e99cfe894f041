apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: loramux
spec:
  selector:
    matchLabels: {app: loramux}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: picker
    port: {number: 9002}
    failureMode: FailOpen # any replica can serve any adapter
---
# Paths are listed one by one, so that /metrics, which names adapters, and the admin routes stay inside the cluster.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: loramux
spec:
  parentRefs:
    - name: inference-gateway # yours
  rules:
    - matches:
        - path: {type: Exact, value: /v1/chat/completions}
        - path: {type: Exact, value: /v1/completions}
        - path: {type: PathPrefix, value: /v1/responses}
        - path: {type: PathPrefix, value: /v1/messages}
        - path: {type: Exact, value: /v1/embeddings}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: loramux}
      timeouts: {request: 0s} # a stream may be long
    - matches:
        - path: {type: PathPrefix, value: /v1/models}
        - path: {type: Exact, value: /generate}
        - path: {type: Exact, value: /generate_stream}
        - path: {type: Exact, value: /classify}
        - path: {type: Exact, value: /classify_batch}
        - path: {type: Exact, value: /pooling}
        - path: {type: Exact, value: /score}
        - path: {type: Exact, value: /v1/score}
        - path: {type: Exact, value: /rerank}
        - path: {type: Exact, value: /v1/rerank}
        - path: {type: Exact, value: /v2/rerank}
        - path: {type: Exact, value: /tokenize}
        - path: {type: Exact, value: /detokenize}
        - path: {type: Exact, value: /tokenizer_info}
        - path: {type: Exact, value: /inference/v1/generate}
        - path: {type: Exact, value: /skyrl/v1/generate}
      backendRefs:
        - {name: loramux, port: 8000}
      timeouts: {request: 0s}
