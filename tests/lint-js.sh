#!/usr/bin/env bash
# Lints all JavaScript, and checks the console page against its JSDoc types.
set -euo pipefail
cd "$(dirname "$0")/.."
tests/interop/install.sh lint
.tools/lint/node_modules/.bin/eslint --max-warnings 0 .
.tools/lint/node_modules/.bin/tsc --project jsconfig.json
