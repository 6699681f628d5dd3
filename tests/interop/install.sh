#!/usr/bin/env bash
# Installs pinned outside tools into .tools/NAME: a virtual environment for requirements/NAME.txt,
# conda-forge's packages for conda/NAME.txt, or the packages of node/NAME. A tool whose pins have
# not changed is left alone.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
tools=$(cd "$here/../.." && pwd)/.tools
export UV_NATIVE_TLS=1 UV_PYTHON_DOWNLOADS=never

if [ ! -x "$tools/uv/bin/uv" ]; then
  python3 -m venv "$tools/uv"
  "$tools/uv/bin/pip" install --quiet uv
fi

for name in "$@"; do
  pins=$here/requirements/$name.txt
  [ -f "$pins" ] || pins=$here/conda/$name.txt
  [ -f "$pins" ] || pins=$here/node/$name/package.json
  cmp -s "$pins" "$tools/$name/.pins" && continue
  echo "installing $name" >&2
  rm -rf "${tools:?}/$name"
  if [[ $pins == "$here"/conda/* ]]; then
    command -v micromamba >/dev/null || { echo "error: $name needs micromamba on the PATH" >&2; exit 1; }
    micromamba create --quiet --yes --prefix "$tools/$name" --override-channels --channel conda-forge --file "$pins"
  elif [[ $pins == *.txt ]]; then
    "$tools/uv/bin/uv" venv --quiet --python python3 "$tools/$name"
    "$tools/uv/bin/uv" pip install --quiet --compile-bytecode --python "$tools/$name" -r "$pins"
  else
    cp -r "$here/node/$name" "$tools/$name"
    (cd "$tools/$name" && npm install --ignore-scripts --no-audit --no-fund --loglevel=error && npm run --if-present setup)
  fi
  cp "$pins" "$tools/$name/.pins"
done
