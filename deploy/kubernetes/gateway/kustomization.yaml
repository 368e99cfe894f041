# All of ../base, behind a Gateway that sends a request to a replica that holds its adapter.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: loramux
resources:
  - ../base
  - pool.yaml
  - picker.yaml
  - policy.yaml
images:
  - name: epp # the Kubernetes project publishes it under this path: name its registry, or your mirror
    newName: registry.example.com/gateway-api-inference-extension/epp
    newTag: v1.5.0
configMapGenerator:
  - name: picker
    files: [scorers.yaml]
patches:
  - target: {kind: Deployment, name: loramux}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --gateway-metrics}
