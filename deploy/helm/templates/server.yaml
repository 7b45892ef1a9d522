{{- define "featurectl.serverContainer" -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .tlsSecret) -}}
ports:
  - {name: grpc, containerPort: 6566}
  - {name: http, containerPort: 6567}
  - {name: metrics, containerPort: 6569}
# It listens once there is a plan and its models are warm, and a model may take half an hour to compile.
startupProbe:
  httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  failureThreshold: 900
readinessProbe:
  httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
  periodSeconds: 5
  timeoutSeconds: 3
livenessProbe:
  httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
  timeoutSeconds: 5
  failureThreshold: 6
# SIGTERM closes the ports at once, before every node has stopped sending to them.
lifecycle:
  preStop:
    sleep: {seconds: 5}
{{- end }}

{{- define "featurectl.serverPod" -}}
nodeSelector: {{ toJson .Values.server.nodeSelector }}
tolerations: {{ toJson .Values.server.tolerations }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "featurectl.labels" (list . "server") | nindent 8 }}
{{- end }}

{{- $server := .Values.server }}
{{- $args := list "serve" "--wait" "--host" "0.0.0.0" "--grpc-port" "6566" "--http-port" "6567" }}
{{- $args = concat $args (list "--metrics-host" "0.0.0.0" "--metrics-port" "6569" "--workers" (toString $server.workers)) }}
{{- $args = append $args (ternary "--require-keys" "--no-keys" $server.requireKeys) }}
{{- with $server.connectionSeconds }}{{ $args = concat $args (list "--connection-seconds" (toString .)) }}{{ end }}
{{- if $server.tlsSecret }}{{ $args = concat $args (list "--tls-cert" "tls/tls.crt" "--tls-key" "tls/tls.key") }}{{ end }}
{{- $part := dict "root" . "component" "server" "image" .Values.images.server "args" $args "resources" $server.resources }}
{{- $_ := merge $part (dict "pod" (include "featurectl.serverPod" .) "container" (include "featurectl.serverContainer" $server)) }}
{{- $_ := merge $part (dict "tlsSecret" $server.tlsSecret "min" $server.minReplicas "max" $server.maxReplicas "threshold" 1) }}
{{- /* Every pod runs every model, so the one that needs the most decides. */}}
{{- $_ := set $part "query" (printf "max(sum by (model, version) (featurectl_model_wanted_replicas%s))" (include "featurectl.series" (list . "server"))) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "featurectl.metadata" (list . "server") | nindent 2 }}
spec:
  {{- if not (include "featurectl.isScaled" $part) }}
  replicas: {{ int $server.minReplicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "featurectl.labels" (list . "server") | nindent 6 }}
  template:
    {{- include "featurectl.pod" $part | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "featurectl.metadata" (list . "server") | nindent 2 }}
spec:
  selector:
    {{- include "featurectl.labels" (list . "server") | nindent 4 }}
  ports:
    - {name: grpc, port: 6566, targetPort: grpc}
    - {name: http, port: 6567, targetPort: http}
{{- include "featurectl.scaling" $part }}
