#!/usr/bin/env bash
# Builds the functions, deploys the stack and applies the config. See docs/deploy.md.
#   STACK       the stack's name (a2a-gateway)
#   CONFIG      the config file (gateway.json5), which a first deploy writes if it is missing
#   PARAMETERS  template parameters, as in "Architecture=arm64 AlarmEmail=ops@example.com"
set -euo pipefail

stack=${STACK:-a2a-gateway}
config=${CONFIG:-gateway.json5}
[[ $config == /* ]] || config=$PWD/$config
read -ra cli <<<"${A2A_GATEWAY:-cargo run --quiet --release --bin a2a-gateway --}"
# A parameter that is left out keeps its deployed value, which `sam build` cannot know. So the
# architecture is always given, and the binaries always match the functions.
read -ra parameters <<<"Architecture=x86_64 ${PARAMETERS:-}"
cd "$(dirname "$0")/.."

fail() {
  echo "error: $1" >&2
  exit 1
}

# The name is also the table's, and starts the functions', which have at most 64 characters.
[[ $stack =~ ^[A-Za-z][A-Za-z0-9-]{2,50}$ ]] ||
  fail "STACK must be 3 to 51 letters, digits and hyphens, and start with a letter"
command -v cargo >/dev/null || fail "cargo is missing; install Rust from https://rustup.rs"
command -v cargo-lambda >/dev/null || fail "Cargo Lambda is missing; run: pip install cargo-lambda"
command -v sam >/dev/null || fail "the AWS SAM CLI is missing; run: pip install aws-sam-cli"

echo "Building the functions. The first build takes several minutes and prints little." >&2
# SAM's cache would hash all of target/, and cargo has its own.
sam build --no-cached --parameter-overrides "${parameters[@]}"
sam deploy --stack-name "$stack" --parameter-overrides "${parameters[@]}" \
  --resolve-s3 --s3-prefix "$stack" --capabilities CAPABILITY_IAM \
  --no-confirm-changeset --no-fail-on-empty-changeset

if [ ! -e "$config" ]; then
  tenants=$("${cli[@]}" --stack "$stack" tenant list --json)
  if [ "$tenants" != "[]" ]; then
    echo "Deployed. There is no $config, so the stack keeps its agents and peers."
    exit
  fi
  "${cli[@]}" init "$config"
fi
echo "Applying $config." >&2
"${cli[@]}" --stack "$stack" apply "$config"
