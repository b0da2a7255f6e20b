# The gate with the fewest permissions: the subscription and node resource group are set, and the certificate comes from
# an existing Secret.
azure:
  subscriptionId: 00000000-0000-0000-0000-000000000001
  nodeResourceGroup: MC_prod_prod_westeurope
gate:
  mode: enforce
  identity: {type: managed, clientId: 00000000-0000-0000-0000-000000000003}
reaper: {enabled: false}
tls:
  source: secret
  secret:
    name: gate-certificate
    caBundle: |
      -----BEGIN CERTIFICATE-----
      -----END CERTIFICATE-----
monitoring:
  alerts: {enabled: true}
