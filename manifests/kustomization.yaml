# The chart, rendered with its default values. Use this as the base of an overlay that sets the image and the Azure
# identities: see docs/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - nodeclaim-guard.yaml
