# Only the reaper, in a custom Azure cloud, with one rule in enforce mode and without the default scheduling settings.
azure:
  environment:
    resourceManagerEndpoint: https://management.cloud.example/
    activeDirectoryEndpoint: https://login.cloud.example/
    tokenAudience: https://management.cloud.example/
gate: {enabled: false}
reaper:
  rules:
    stuck-finalizer: {mode: enforce}
pods: {priorityClassName: "", tolerations: [], affinity: null, nodeSelector: null}
