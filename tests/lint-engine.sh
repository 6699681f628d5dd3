#!/usr/bin/env bash
# Fails if the engine has an AWS, Lambda, HTTP or database crate under it. Those belong behind a port.
set -euo pipefail
cd "$(dirname "$0")/.."

crates() {
  cargo tree --locked --edges normal,build --prefix none --format '{p}' "$@" | cut -d' ' -f1 | sort -u
}

# No pattern knows every client and database, so each direct dependency is named here.
allowed='a2a-gateway-(engine|domain|protocol)|async-stream|async-trait|base64|futures-util|hex|jiff|lru'
allowed+='|serde|serde_json|serde_path_to_error|sha2|subtle|thiserror|tokio|tracing|url|uuid'
# What those could bring in with another feature. mio and socket2 are under every async client.
banned='^(aws|lambda|http|hyper|h2|axum|reqwest|tower|tonic|mio|socket2)|sql|postgres|dyno'

direct=$(crates --depth 1 -p a2a-gateway-engine -p a2a-gateway-domain -p a2a-gateway-protocol)
all=$(crates -p a2a-gateway-engine)
found=$(grep -Evx "$allowed" <<<"$direct" || true; grep -E "$banned" <<<"$all" || true)
if [ -n "$found" ]; then
  echo "error: a2a-gateway-engine must not depend on: $(sort -u <<<"$found" | xargs)" >&2
  exit 1
fi
