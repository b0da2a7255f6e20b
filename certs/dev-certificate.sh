#!/usr/bin/env bash
# Makes a throwaway CA and a 30-day serving certificate for development.
#
#   certs/dev-certificate.sh [DIRECTORY [NAME...]]
#
# Writes ca.crt, tls.crt and tls.key to DIRECTORY (default certs/dev, which git ignores). A NAME is a DNS name or an
# IP address; the defaults are the chart's Service, localhost and 127.0.0.1. The CA's private key is discarded.
set -euo pipefail

out=${1:-$(dirname "$0")/dev}
names=("${@:2}")
((${#names[@]})) || names=(nodeclaim-guard-gate.nodeclaim-guard.svc localhost 127.0.0.1)

alternatives=
for name in "${names[@]}"; do
  if [[ $name =~ ^[0-9.]+$ || $name == *:* ]]; then kind=IP; else kind=DNS; fi
  alternatives+="${alternatives:+,}$kind:$name"
done

umask 077
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"

cat >"$work/openssl.cnf" <<CONFIG
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = critical,CA:TRUE,pathlen:0
keyUsage = critical,keyCertSign
subjectKeyIdentifier = hash
[server]
basicConstraints = critical,CA:FALSE
keyUsage = critical,digitalSignature
extendedKeyUsage = serverAuth
authorityKeyIdentifier = keyid
subjectAltName = $alternatives
CONFIG

new_key() { openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -pkeyopt ec_param_enc:named_curve -out "$1"; }
request() { openssl req -new -sha256 -config "$work/openssl.cnf" "$@"; }

new_key "$work/ca.key"
request -x509 -days 30 -extensions authority -key "$work/ca.key" -subj "/CN=nodeclaim-guard dev CA" -out "$out/ca.crt"
new_key "$out/tls.key"
request -key "$out/tls.key" -subj /CN=nodeclaim-guard |
  openssl x509 -req -sha256 -days 30 -CA "$out/ca.crt" -CAkey "$work/ca.key" -set_serial "0x$(openssl rand -hex 16)" \
    -extfile "$work/openssl.cnf" -extensions server -out "$out/tls.crt"

echo "nodeclaim-guard webhook --tls-cert-file $out/tls.crt --tls-key-file $out/tls.key"
