{{- /* A worker rides out the failures of its stores by itself, so the probes ask only that its process answers. */}}
{{- define "featurectl.workerContainer" -}}
ports:
  - {name: metrics, containerPort: 6569}
startupProbe:
  httpGet: {path: /metrics, port: metrics}
  periodSeconds: 2
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /metrics, port: metrics}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{- $roles := dict }}
{{- if .Values.settings.kafka_servers }}{{ $roles = deepCopy .Values.workers }}{{ end }}
{{- if .Values.monitor.enabled }}
{{- $_ := set $roles "monitor" (dict "minReplicas" 1 "maxReplicas" 1 "resources" .Values.monitor.resources) }}
{{- end }}
{{- range $role, $worker := $roles }}
{{- /* No --name: a pod's changes at each restart, and the group would wait for the old one. */}}
{{- $args := list "worker" $role "--wait" "--metrics-host" "0.0.0.0" "--metrics-port" "6569" }}
{{- $part := dict "root" $ "component" $role "image" $.Values.images.server "args" $args "resources" $worker.resources }}
{{- $_ := merge $part (dict "container" (include "featurectl.workerContainer" $) "threshold" $worker.lagSeconds) }}
{{- $_ := merge $part (dict "min" $worker.minReplicas "max" (min $worker.maxReplicas $.Values.settings.partitions)) }}
{{- /*
KEDA's own Kafka scaler must be told a consumer group, and a writer's changes with each generation. So the workers
report their lag. That of a source or view that has gone stands still, and is left out.
*/}}
{{- $pods := include "featurectl.series" (list $ $role) }}
{{- $_ := set $part "query" (printf "sum(max by (pod) (featurectl_worker_lag_seconds%s and rate(featurectl_worker_messages_total%s[2m]) > 0))" $pods $pods) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "featurectl.metadata" (list $ $role) | nindent 2 }}
spec:
  {{- if not (include "featurectl.isScaled" $part) }}
  replicas: {{ int $worker.minReplicas }}
  {{- end }}
  {{- if eq (int $worker.maxReplicas) 1 }}
  # Not even an upgrade may run two.
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels:
      {{- include "featurectl.labels" (list $ $role) | nindent 6 }}
  template:
    {{- include "featurectl.pod" $part | nindent 4 }}
{{- include "featurectl.scaling" $part }}
{{- end }}
