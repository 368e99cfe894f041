# The server, Redis and a bucket. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: loramux
resources:
  - namespace.yaml
  - server.yaml
  - redis.yaml
  - bucket.yaml
images:
  - name: loramux # docker build --target gpu .
    newName: registry.example.com/loramux
    newTag: 0.1.0-gpu
