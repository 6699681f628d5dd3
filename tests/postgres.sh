#!/usr/bin/env bash
# PostgreSQL for the tests, from the PATH, Debian's package or .tools/postgres.
#   postgres.sh install          installs one if there is none
#   postgres.sh with COMMAND…    runs COMMAND with a new server's URL in TEST_POSTGRES
#   postgres.sh PROGRAM…         runs one of its programs, such as initdb or pgbouncer
set -euo pipefail
tools=$(cd "$(dirname "$0")/.." && pwd)/.tools
for bin in "$tools/postgres/bin" /usr/lib/postgresql/*/bin /usr/sbin; do PATH=$PATH:$bin; done

# The server refuses to run as root.
as_user=()
[ "$(id -u)" != 0 ] || as_user=(unshare --map-user=1000 --map-group=1000)

case $1 in
install)
  command -v initdb >/dev/null && exit
  if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$tools/postgres" --override-channels --channel conda-forge postgresql
  else
    echo "error: PostgreSQL 15 or later is missing; on Debian or Ubuntu, run: apt-get install postgresql" >&2
    exit 1
  fi
  ;;
with)
  data=$(mktemp -d)
  trap '"$0" pg_ctl --silent -D "$data/db" -m immediate stop; rm -rf "$data"' EXIT
  port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
  "$0" initdb --no-sync --auth=trust --username=test -D "$data/db" >/dev/null
  "$0" pg_ctl --silent -D "$data/db" -l "$data/log" start \
    -o "-h 127.0.0.1 -p $port -k $data -c fsync=off -c max_connections=500"
  TEST_POSTGRES=postgres://test@127.0.0.1:$port "${@:2}"
  ;;
*) exec "${as_user[@]}" "$@" ;;
esac
