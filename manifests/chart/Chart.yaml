apiVersion: v2
name: nodeclaim-guard
description: Keeps Karpenter's NodeClaims consistent with their Azure VMs, and cleans up leaked Azure resources
type: application
version: 0.1.0
appVersion: "0.1.0"
# The webhook uses matchConditions, so that ordinary updates never reach it. They are stable from Kubernetes 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [karpenter, azure, aks, admission-webhook]
