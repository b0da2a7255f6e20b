{{/*
Object names do not include the Helm release name, because Azure's federated credentials refer to the service accounts
by name. A cluster must have only one installation, and the fixed names make Helm refuse a second release.

Templates that differ by component take (list $ "gate") or (list $ "reaper").
*/}}

{{- define "guard.labels" -}}
app.kubernetes.io/name: nodeclaim-guard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "guard.componentLabels" -}}
{{ include "guard.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "guard.selector" -}}
app.kubernetes.io/name: nodeclaim-guard
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The name, namespace and labels of a component's own objects. */}}
{{- define "guard.metadata" -}}
name: nodeclaim-guard-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "guard.componentLabels" . | nindent 2 }}
{{- end }}

{{- define "guard.mode" -}}
{{- $values := (first .).Values }}
{{- (get $values (last .)).mode | default $values.mode }}
{{- end }}

{{- define "guard.image" -}}
{{- with .Values.image }}
{{- .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{- define "guard.dnsName" -}}
nodeclaim-guard-gate.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Each tls.source has its own Secret, so that a new source never reads what the previous source wrote. */}}
{{- define "guard.tlsSecret" -}}
{{- $names := dict "self" "nodeclaim-guard-tls" "cert-manager" "nodeclaim-guard-cert-manager" "secret" .Values.tls.secret.name }}
{{- get $names .Values.tls.source }}
{{- end }}

{{/* Not empty if a long-running pod serves the reaper's metrics. */}}
{{- define "guard.servesReaperFigures" -}}
{{- if and .Values.reaper.enabled (or .Values.gate.enabled (eq .Values.reaper.kind "Deployment")) }}true{{ end }}
{{- end }}

{{/* The files of ConfigMap nodeclaim-guard-config. Empty if there are none. */}}
{{- define "guard.files" -}}
{{- with .Values.azure.environment }}
environment.json: {{ toJson . | quote }}
{{- end }}
{{- with .Values.extraCA }}
ca.crt: {{ quote . }}
{{- end }}
{{- end }}

{{- define "guard.serviceAccount" -}}
{{- $values := (first .).Values }}
{{- $identity := (get $values (last .)).identity -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "guard.metadata" . | nindent 2 }}
  {{- if and (eq $identity.type "workload") $identity.clientId }}
  annotations:
    azure.workload.identity/client-id: {{ quote $identity.clientId }}
    {{- with $values.azure.tenantId }}
    azure.workload.identity/tenant-id: {{ quote . }}
    {{- end }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}

{{/*
A Role and its binding to a component's service account. If no namespace is given, both are cluster-wide.
Takes a dict: root, component, name, namespace, and rules (the name of the template that renders the rules).
*/}}
{{- define "guard.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $metadata := dict "name" .name "labels" (include "guard.componentLabels" (list .root .component) | fromYaml) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- include .rules .root | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: nodeclaim-guard-{{ .component }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}
