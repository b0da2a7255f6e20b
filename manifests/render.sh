#!/usr/bin/env bash
# Renders the chart to plain YAML files. With --check, writes nothing and fails if a file is out of date.
set -euo pipefail
cd "$(dirname "$0")/.."

# Drops the labels that mark objects as managed by Helm. Also drops blank lines, which differ between Helm 3 and 4.
render() {
  echo "# Rendered from manifests/chart by manifests/render.sh. Do not edit."
  helm template nodeclaim-guard manifests/chart --namespace nodeclaim-guard --kube-version 1.30.0 "$@" |
    grep -vE '^ *(app.kubernetes.io/managed-by:|helm.sh/chart:|# Source:|$)'
}

keep() {
  if [[ $mode == --check ]]; then
    diff -u "$1" - || { echo "$1 is out of date: run manifests/render.sh" >&2; return 1; }
  else
    cat >"$1"
  fi
}

mode=${1:-}
render | keep manifests/nodeclaim-guard.yaml
render --set tls.source=cert-manager --show-only templates/gate/cert-manager.yaml | keep certs/cert-manager.yaml
