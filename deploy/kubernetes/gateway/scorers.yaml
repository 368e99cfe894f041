# Each scorer gives a replica 0 to 1. Affinity gives 1 for holding the adapter and 0.8 for having room, so holding it
# is worth 2 here: as much as the shortest queue is over the longest.
apiVersion: inference.networking.x-k8s.io/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: lora-affinity-scorer
  - type: queue-scorer
  - type: kv-cache-utilization-scorer
  - type: passthrough-parser
parser: # the default one writes each body anew, which reorders a schema's properties and rounds a large seed
  pluginRef: passthrough-parser
schedulingProfiles:
  - name: default
    plugins:
      - {pluginRef: lora-affinity-scorer, weight: 10}
      - {pluginRef: queue-scorer, weight: 2}
      - {pluginRef: kv-cache-utilization-scorer, weight: 2}
