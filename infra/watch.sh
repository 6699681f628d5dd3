#!/usr/bin/env bash
# Runs the real functions under `cargo lambda watch`, with local services. See docs/deploy.md.
#   PORT      where the gateway listens (9000)
#   DATA_DIR  where tasks and secrets are kept (.a2a-gateway)
#   CONFIG    a config file to apply first
set -euo pipefail

port=${PORT:-9000}
data=${DATA_DIR:-.a2a-gateway}
config=${CONFIG:-}
[[ $data == /* ]] || data=$PWD/$data
[[ -z $config || $config == /* ]] || config=$PWD/$config
read -ra cli <<<"${A2A_GATEWAY:-cargo run --quiet --bin a2a-gateway --}"
cd "$(dirname "$0")/.."
root=$PWD

fail() {
  echo "error: $1" >&2
  exit 1
}

command -v cargo >/dev/null || fail "cargo is missing; install Rust from https://rustup.rs"
command -v cargo-lambda >/dev/null || fail "Cargo Lambda is missing; run: pip install cargo-lambda"

stop() {
  for job in $(jobs -rp); do kill "$job" 2>/dev/null || true; done
  wait
}
trap stop EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

# The last run's file names a port and a key that are gone.
rm -f "$data/functions.env"
"${cli[@]}" dev --data-dir "$data" --functions-at "http://127.0.0.1:$port" \
  ${config:+--config "$config"} &
services=$!
until [ -s "$data/functions.env" ]; do
  kill -0 "$services" 2>/dev/null || fail "the local services did not start"
  sleep 0.1
done

if [ "$(uname)" = Linux ]; then
  # Each instance takes an inotify watch on every folder below here, ignored or not, and target/
  # and .tools/ would use them up. So it is shown only the sources.
  mkdir -p target/watched
  cd target/watched
  ln -sf "$root/functions" "$root/shared" .
elif [ ! -e "$data/.gitignore" ]; then
  # Otherwise each stored task would restart the functions.
  echo '*' >"$data/.gitignore"
fi
# The file's variables replace the caller's, but it has no session token to replace this one.
unset AWS_SESSION_TOKEN
cargo lambda watch -A 127.0.0.1 -P "$port" --concurrency 8 --disable-cors \
  --manifest-path "$root/Cargo.toml" --env-file "$data/functions.env" &
functions=$!

while kill -0 "$services" 2>/dev/null && kill -0 "$functions" 2>/dev/null; do
  sleep 0.5
done
fail "the local services or cargo lambda watch stopped"
