# The `a2a-gateway` command. docs/self-hosting.md explains how to run it.
FROM rust:1.100-trixie AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path infra/cli --root /built

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /built/bin/a2a-gateway /usr/local/bin/
USER 65534:65534
EXPOSE 8787
ENTRYPOINT ["a2a-gateway"]
CMD ["--help"]
