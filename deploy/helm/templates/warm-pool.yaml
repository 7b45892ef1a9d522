{{- if .Values.warmPool.replicas }}
{{- $class := printf "%s-%s-warm-pool" .Release.Namespace (include "featurectl.name" .) }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $class | quote }}
  labels:
    {{- include "featurectl.labels" (list . "warm-pool") | nindent 4 }}
# Under any ordinary pod's, but not under -10: the cluster autoscaler would add no node for those.
value: -5
preemptionPolicy: Never
description: Placeholders, which give way to any other pod.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "featurectl.metadata" (list . "warm-pool") | nindent 2 }}
spec:
  replicas: {{ int .Values.warmPool.replicas }}
  selector:
    matchLabels:
      {{- include "featurectl.labels" (list . "warm-pool") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "featurectl.labels" (list . "warm-pool") | nindent 8 }}
    spec:
      priorityClassName: {{ $class | quote }}
      terminationGracePeriodSeconds: 0
      nodeSelector: {{ toJson .Values.server.nodeSelector }}
      tolerations: {{ toJson .Values.server.tolerations }}
      {{- include "featurectl.podSecurity" . | nindent 6 }}
      containers:
        # The server's image and size, so that one which takes its place has nothing to wait for.
        - name: placeholder
          image: {{ .Values.images.server | quote }}
          command: [sleep, infinity]
          resources: {{ toJson .Values.server.resources }}
          {{- include "featurectl.containerSecurity" . | nindent 10 }}
{{- end }}
