{{/* Short enough for the suffixes: Flink allows a name 45 characters, and a CronJob 52. */}}
{{- define "featurectl.name" -}}
{{- if gt (len .Release.Name) 30 }}{{ fail "choose a release name of at most 30 characters" }}{{ end -}}
{{- .Release.Name -}}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "featurectl.labels" -}}
app.kubernetes.io/name: featurectl
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "featurectl.metadata" -}}
name: {{ printf "%s-%s" (include "featurectl.name" (first .)) (last .) | quote }}
labels:
  {{- include "featurectl.labels" . | nindent 2 }}
{{- end }}

{{- define "featurectl.hasFlink" -}}
{{- if and .Values.settings.kafka_servers (not .Values.settings.flink_url) }}true{{ end -}}
{{- end }}

{{/* Takes (list NAME VALUE), for what is about to be written where it is not secret. */}}
{{- define "featurectl.refuseSecret" -}}
{{- $name := first . }}
{{- $value := last . }}
{{- if kindIs "map" $value }}
  {{- range $inner, $item := $value }}{{ include "featurectl.refuseSecret" (list (printf "%s.%s" $name $inner) $item) }}{{ end }}
{{- else if or (regexMatch "password|secret|token$|jaas|user\\.info|key\\.pem|keystore\\.key|oauthbearer\\.config|remote_keys" $name) (regexMatch "://[^/]*:[^/]*@|password=" (toString $value)) }}
  {{- fail (printf "%s is a secret: give it as an environment variable in your Secret" $name) }}
{{- end }}
{{- end }}

{{/* JSON's strings, numbers and booleans are TOML's too, and null is left out. Helm's own toToml would write 4 as 4.0. */}}
{{- define "featurectl.tomlValue" -}}
{{- if kindIs "map" . }}
  {{- $pairs := list }}
  {{- range $name, $value := . }}
    {{- if not (kindIs "invalid" $value) }}
      {{- $pairs = append $pairs (printf "%s = %s" (toJson $name) (include "featurectl.tomlValue" $value)) }}
    {{- end }}
  {{- end }}
  {{- printf "{%s}" (join ", " $pairs) }}
{{- else }}
  {{- toJson . }}
{{- end }}
{{- end }}

{{- define "featurectl.toml" -}}
{{- $settings := deepCopy .Values.settings }}
{{- $_ := required "set settings.warehouse, such as to s3://bucket/features" $settings.warehouse }}
{{- include "featurectl.refuseSecret" (list "settings" $settings) }}
{{- if include "featurectl.hasFlink" . }}
  {{- $_ := set $settings "flink_url" (printf "http://%s-flink-rest:8081" (include "featurectl.name" .)) }}
{{- end }}
{{- range $name, $value := $settings }}
  {{- if not (kindIs "invalid" $value) }}
    {{- printf "%s = %s\n" (toJson $name) (include "featurectl.tomlValue" $value) }}
  {{- end }}
{{- end }}
{{- end }}
