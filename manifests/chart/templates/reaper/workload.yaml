{{- define "guard.reaper.args" }}
{{- $reaper := .Values.reaper }}
- reap
{{- if eq $reaper.kind "Deployment" }}
- --watch
{{- end }}
{{- if eq .Values.log.format "json" }}
- --output=json
{{- end }}
- --mode={{ include "guard.mode" (list . "reaper") }}
{{- range $rule, $settings := $reaper.rules }}
{{- range $flag, $value := $settings }}
- --{{ $flag }}={{ $rule }}={{ $value }}
{{- end }}
{{- end }}
{{- with $reaper.createTimeout }}
- --create-timeout={{ . }}
{{- end }}
{{- with $reaper.launchTimeout }}
- --launch-timeout={{ . }}
{{- end }}
{{- $limit := $reaper.maxDeletions }}
{{- if not (kindIs "invalid" $limit) }}
- --max-deletions={{ kindIs "string" $limit | ternary $limit (int64 $limit) }}
{{- end }}
{{- end }}

{{- if and .Values.reaper.enabled (eq .Values.reaper.kind "Deployment") }}
{{ include "guard.deployment" (list . "reaper") }}
{{- else if .Values.reaper.enabled }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "guard.metadata" (list . "reaper") | nindent 2 }}
spec:
  schedule: {{ quote .Values.reaper.schedule }}
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 60
  successfulJobsHistoryLimit: 1
  failedJobsHistoryLimit: 1
  jobTemplate:
    metadata:
      labels:
        {{- include "guard.componentLabels" (list . "reaper") | nindent 8 }}
    spec:
      # A failed Job is not retried, because the next scheduled run does the same work.
      backoffLimit: 0
      # The reaper stops by itself within --sweep-timeout (3m by default). This deadline is for a pod that never starts,
      # which would block all later runs.
      activeDeadlineSeconds: 240
      # Without a TTL, a failed Job stays until the next failure, and keeps cluster-wide alerts on failed Jobs firing.
      ttlSecondsAfterFinished: 600
      template:
        {{- include "guard.pod" (list . "reaper") | nindent 8 }}
{{- end }}
