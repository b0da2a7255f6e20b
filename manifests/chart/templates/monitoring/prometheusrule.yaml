{{- /* Leave out the alerts of a disabled component. They would only report that its metrics are missing. */}}
{{- $reaper := include "guard.servesReaperFigures" . }}
{{- $wanted := dict
  "nodeclaim-guard-gate" .Values.gate.enabled
  "nodeclaim-guard-reaper" $reaper
  "nodeclaim-guard-azure" (or .Values.gate.enabled $reaper)
}}
{{- $groups := list }}
{{- range (.Files.Get "files/alerts.yaml" | replace "docs/runbook.md" .Values.monitoring.alerts.runbookUrl | fromYaml).groups }}
{{- if get $wanted .name }}
{{- $groups = append $groups . }}
{{- end }}
{{- end }}
{{- if and .Values.monitoring.alerts.enabled $groups }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: nodeclaim-guard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "guard.labels" . | fromYaml) (.Values.monitoring.labels | default dict) | toYaml | nindent 4 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
