#!/usr/bin/env bash
# Runs a command with loopback as its only network, where the system allows that.
set -euo pipefail
if ! unshare --map-root-user --net true 2>/dev/null; then
  echo "no network namespaces here; running on the host's network" >&2
  exec "$@"
fi
loopback_up='import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))'
exec unshare --map-root-user --net bash -c 'python3 -c "$0" && exec "$@"' "$loopback_up" "$@"
