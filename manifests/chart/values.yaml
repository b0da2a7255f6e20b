# observe: report, and change nothing. enforce: deny unsafe releases and clean up.
mode: observe

# Set on AKS Automatic, whose safeguards refuse the default pods. It drops the CriticalAddonsOnly toleration from
# pods.tolerations, and gives the CronJob's container probes.
aksAutomatic: false

image:
  # No image is published. Build the Dockerfile and push it to a registry of yours.
  repository: nodeclaim-guard
  # Empty: the chart's appVersion.
  tag: ""
  # sha256:..., used instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

azure:
  # Each of these six is discovered from the cluster when empty.
  subscriptionId: ""
  nodeResourceGroup: ""
  clusterName: ""
  clusterResourceGroup: ""
  machinesPool: ""
  provisionMode: ""
  # Empty: the cluster's tenant.
  tenantId: ""
  # AzurePublicCloud (when empty), AzureUSGovernmentCloud or AzureChinaCloud.
  cloud: ""
  # Any other cloud: resourceManagerEndpoint, activeDirectoryEndpoint and tokenAudience.
  environment: {}

# The admission webhook.
gate:
  enabled: true
  # Empty: the top-level mode.
  mode: ""
  # What to do with a NodeClaim's release when Azure gives no answer: deny or allow.
  onUnknown: deny
  # Needs manifests/azure/read-role.json.
  identity:
    # workload: Microsoft Entra Workload ID, with clientId.
    # secret: secretName holds AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET.
    # managed: an identity of the node, chosen by clientId.
    type: workload
    clientId: ""
    secretName: ""
  # More than two divide the share of Azure's rate limits that two have.
  replicas: 2
  # How long the API server waits for a verdict.
  timeoutSeconds: 10
  # Added to the ValidatingWebhookConfiguration.
  webhookAnnotations: {}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 128Mi}
  extraArgs: []
  extraEnv: []

# The periodic sweep.
reaper:
  enabled: true
  # Empty: the top-level mode.
  mode: ""
  # CronJob sweeps on `schedule`. Deployment stays, watches the cluster and sweeps when something falls due.
  kind: CronJob
  # `doctor` and `status` take more than 5 minutes without a sweep for a fault.
  schedule: "* * * * *"
  # For the Deployment. One acts and the others stand by.
  replicas: 1
  # Needs manifests/azure/read-role.json, and delete-role.json to delete in Azure.
  identity:
    type: workload
    clientId: ""
    secretName: ""
  # A mode or grace for one rule, such as: {orphan-disk: {mode: enforce, grace: 1h}}
  rules: {}
  # Empty: the binary's defaults, which `nodeclaim-guard reap --help` shows.
  createTimeout: ""
  launchTimeout: ""
  # The breaker's limit: a number, or a share of the claims such as 10%.
  maxDeletions: null
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 256Mi}
  extraArgs: []
  extraEnv: []

# The webhook's serving certificate.
tls:
  # self: the webhook makes and renews it, and sets caBundle.
  # cert-manager: cert-manager does.
  # secret: you do.
  source: self
  # For self and cert-manager.
  validity: 2160h
  caValidity: 87600h
  certManager:
    # An issuer of yours (name, kind, group) that fills ca.crt. Empty: a private CA in this namespace.
    issuerRef: {}
  secret:
    # A kubernetes.io/tls Secret for nodeclaim-guard-gate.<namespace>.svc.
    name: ""
    # Its CA as PEM. Leave empty if an injector sets caBundle through gate.webhookAnnotations.
    caBundle: ""

# For calls to Azure.
proxy:
  url: ""
  # Hosts to reach directly, besides the API server.
  noProxy: []
# PEM certificates to trust besides the image's, such as an inspecting proxy's.
extraCA: ""

log:
  # json or text.
  format: json
  # A RUST_LOG filter, such as debug.
  level: ""

# For the pods of both gate and reaper.
pods:
  labels: {}
  annotations: {}
  # They must find room while Karpenter cannot add any.
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
  # Keep off the nodes whose removal we judge, where there are others.
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          preference:
            matchExpressions:
              - {key: karpenter.sh/nodepool, operator: DoesNotExist}

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call the webhook. Empty: any, as the API server's address differs between clusters.
  webhookFrom: []
  # Peers that may read /metrics. Empty: any.
  metricsFrom: []
  # DNS, Azure and the API server. Add a rule for a proxy or for managed identity.
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
        - {port: 443, protocol: TCP}
        - {port: 6443, protocol: TCP}

monitoring:
  # Added to the monitors and the rule, for your Prometheus to select them.
  labels: {}
  podMonitor:
    # For the Prometheus operator.
    enabled: false
    # For Azure Managed Prometheus.
    azure: false
    interval: 30s
  # A PrometheusRule with files/alerts.yaml.
  alerts:
    enabled: false
    # Where your people can read docs/runbook.md.
    runbookUrl: docs/runbook.md
  # A ConfigMap with files/dashboard.json, for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
