{{- define "featurectl.podSecurity" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.images.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "featurectl.containerSecurity" -}}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/*
A pod's template. Takes a dict of root, component, image, args and resources, and optionally tlsSecret, and as YAML,
more of the `pod` and of the `container`.
*/}}
{{- define "featurectl.pod" -}}
{{- $values := .root.Values }}
{{- $name := include "featurectl.name" .root -}}
metadata:
  labels:
    {{- include "featurectl.labels" (list .root .component) | nindent 4 }}
  annotations:
    # Settings are read once. Definitions come from the registry, and need no restart.
    checksum/settings: {{ include "featurectl.toml" .root | sha256sum | quote }}
    # Its volumes hold only caches, which must not keep a node alive.
    cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: state,tmp
spec:
  serviceAccountName: {{ printf "%s-pods" $name | quote }}
  # The server may take 28 s over its requests, and 30 s over its feature log.
  terminationGracePeriodSeconds: 70
  {{- include "featurectl.podSecurity" .root | nindent 2 }}
  {{- .pod | default "" | nindent 2 }}
  containers:
    - name: featurectl
      image: {{ .image | quote }}
      # Kubernetes would expand $(NAME).
      args: {{ toJson .args | replace "$" "$$" }}
      envFrom:
        - secretRef: {name: {{ $values.secret | quote }}}
      # Named, so that a pod without one fails to start. It would otherwise use a SQLite file of its own.
      env:
        {{- range list "FEATURECTL_REGISTRY_URL" "FEATURECTL_CATALOG_URL" "FEATURECTL_ONLINE_URL" }}
        - name: {{ . }}
          valueFrom:
            secretKeyRef: {name: {{ $values.secret | quote }}, key: {{ . }}}
        {{- end }}
      resources: {{ toJson .resources }}
      {{- include "featurectl.containerSecurity" . | nindent 6 }}
      {{- .container | default "" | nindent 6 }}
      volumeMounts:
        - {name: project, mountPath: /project/features, readOnly: true}
        - {name: state, mountPath: /project/.featurectl}
        - {name: tmp, mountPath: /tmp}
        {{- if .tlsSecret }}
        - {name: tls, mountPath: /project/tls, readOnly: true}
        {{- end }}
        {{- range $values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: project, configMap: {name: {{ printf "%s-project" $name | quote }}}}
    - {name: state, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
    {{- with .tlsSecret }}
    - {name: tls, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- range $values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{/*
What keeps a Deployment's pods up: its disruption budget and its scaler. Takes a dict of root, component, min, max,
and a Prometheus query with the threshold that one replica should have of it.
*/}}
{{- define "featurectl.scaling" -}}
{{- $scaling := .root.Values.autoscaling }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "featurectl.metadata" (list .root .component) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "featurectl.labels" (list .root .component) | nindent 6 }}
{{- if include "featurectl.isScaled" . }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "featurectl.metadata" (list .root .component) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ printf "%s-%s" (include "featurectl.name" .root) .component | quote }}}
  minReplicaCount: {{ int .min }}
  maxReplicaCount: {{ int .max }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson $scaling.behavior }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "set autoscaling.prometheusUrl" $scaling.prometheusUrl | quote }}
        query: {{ .query | quote }}
        threshold: {{ .threshold | quote }}
    # The larger answer wins. This one scales lookups, and keeps the workers that have just cleared a lag.
    - type: cpu
      metricType: Utilization
      metadata: {value: {{ $scaling.cpuPercent | quote }}}
{{- end }}
{{- end }}

{{- define "featurectl.isScaled" -}}
{{- if lt (int .min) 1 }}{{ fail (printf "the %s needs a minReplicas of at least 1: its pods report its load" .component) }}{{ end -}}
{{- if and .root.Values.autoscaling.enabled (gt (int .max) (int .min)) }}true{{ end -}}
{{- end }}

{{/* Takes (list $ COMPONENT), and gives the PromQL that selects its pods. */}}
{{- define "featurectl.series" -}}
{{- printf "{namespace=%q, pod=~\"%s-%s-[^-]+-[^-]+\"}" (first .).Release.Namespace (include "featurectl.name" (first .)) (last .) -}}
{{- end }}
