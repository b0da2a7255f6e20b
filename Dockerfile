# docker buildx build --platform linux/amd64,linux/arm64 --tag REGISTRY/nodeclaim-guard:0.1.0 --push .

# Debian with Rust. Its glibc must be no newer than the runtime image's.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-trixie
# glibc, libgcc and CA certificates in /etc/ssl/certs. No shell.
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian13:nonroot

# This stage runs on the builder's own architecture and cross-compiles, because the Azure crates compile far too slowly
# under emulation.
FROM --platform=$BUILDPLATFORM $BUILD_IMAGE AS build
ARG BUILDARCH
ARG TARGETARCH
RUN set -eu; \
    case "$TARGETARCH" in \
      amd64) cpu=x86_64 compiler=gcc-x86-64-linux-gnu ;; \
      arm64) cpu=aarch64 compiler=gcc-aarch64-linux-gnu ;; \
      *) echo "unsupported architecture: $TARGETARCH" >&2; exit 1 ;; \
    esac; \
    if [ "$TARGETARCH" != "$BUILDARCH" ]; then \
      apt-get update; \
      apt-get install --yes --no-install-recommends "$compiler" "libc6-dev-$TARGETARCH-cross"; \
    fi; \
    rustup target add "$cpu-unknown-linux-gnu"; \
    echo "$cpu-unknown-linux-gnu" >/target
ENV CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=x86_64-linux-gnu-gcc \
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# See .cargo/config.toml, which is not copied.
ENV AWS_LC_SYS_NO_JITTER_ENTROPY=1 \
    JEMALLOC_SYS_WITH_MALLOC_CONF=narenas:1,tcache_nslots_small_max:32,dirty_decay_ms:1000
WORKDIR /src
# The dependencies take most of the time. This layer builds them around empty sources, so it changes only with the manifests.
COPY Cargo.toml Cargo.lock ./
COPY tests/lab/Cargo.toml tests/lab/
RUN mkdir src tests/lab/src && echo 'fn main() {}' >src/main.rs && touch tests/lab/src/lib.rs && \
    cargo build --locked --profile dist --package nodeclaim-guard --target "$(cat /target)"
COPY src src
# COPY keeps the files' times, so Cargo would take the empty program for the newer one.
RUN touch src/main.rs && \
    cargo build --locked --profile dist --package nodeclaim-guard --target "$(cat /target)" && \
    install -D "target/$(cat /target)/dist/nodeclaim-guard" /out/nodeclaim-guard

FROM $RUNTIME_IMAGE
LABEL org.opencontainers.image.title="nodeclaim-guard" \
      org.opencontainers.image.description="Keeps Karpenter's NodeClaims and the Azure resources behind them in agreement" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY LICENSE /usr/share/doc/nodeclaim-guard/LICENSE
COPY --from=build /out/nodeclaim-guard /usr/local/bin/nodeclaim-guard
# The user is a number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8443 8080
ENTRYPOINT ["/usr/local/bin/nodeclaim-guard"]
