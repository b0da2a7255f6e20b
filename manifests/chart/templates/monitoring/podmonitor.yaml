{{- $monitor := .Values.monitoring.podMonitor }}
{{- range $group, $enabled := dict "monitoring.coreos.com" $monitor.enabled "azmonitoring.coreos.com" $monitor.azure }}
{{- if $enabled }}
---
apiVersion: {{ $group }}/v1
kind: PodMonitor
metadata:
  name: nodeclaim-guard
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge (include "guard.labels" $ | fromYaml) ($.Values.monitoring.labels | default dict) | toYaml | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeclaim-guard
  podMetricsEndpoints:
    - port: admin
      path: /metrics
      interval: {{ $monitor.interval }}
  {{- if hasPrefix "az" $group }}
  # Azure Managed Prometheus drops series that exceed these limits.
  labelLimit: 63
  labelNameLengthLimit: 511
  labelValueLengthLimit: 1023
  {{- end }}
{{- end }}
{{- end }}
