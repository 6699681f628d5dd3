.PHONY: run test test-postgres interop interop-quick quick-tools lint watch deploy bench simulate soak fuzz upgrade

INSTALL := tests/interop/install.sh
POSTGRES := tests/postgres.sh
OFFLINE := tests/interop/offline.sh
PYTEST := $(OFFLINE) .tools/runner/bin/pytest
NEEDS_REGISTRY := tests/interop/test_install.py
QUICK_TOOLS := runner a2a03 a2a0310 a2a030 agent-framework a2a-js oidc hermes sam lambda-python
SLOW_TOOLS := ministack awscli cargo-lambda langgraph openclaw browser adk strands crewai litellm \
  agentcore agentcore-v1 otel otel-tui
PORT ?= 8787
SEEDS ?= 10000
# The end-to-end tests mostly wait, so even two cores can run more than two.
export RUST_TEST_THREADS ?= 4

run:
	cargo run --locked --bin a2a-gateway -- dev --port $(PORT)

# The end-to-end tests run the binaries, which `cargo test` alone does not build.
test: debug
	cargo test --locked --workspace

# The storage contract and the end-to-end tests again, on `serve` with a PostgreSQL of their own.
test-postgres: debug
	$(POSTGRES) install
	$(POSTGRES) with cargo test --locked --workspace --bin simulation postgresql:: -- --ignored
	$(POSTGRES) with cargo test --locked --workspace --test e2e -- --include-ignored \
	  $$(sed -n 's/^[a-z]/--skip &/p' tests/e2e/lambda-only.txt)

interop: debug
	$(INSTALL) $(QUICK_TOOLS) $(SLOW_TOOLS)
	$(POSTGRES) install
	$(PYTEST) --ignore tests/interop/test_soak.py --ignore $(NEEDS_REGISTRY)
	.tools/runner/bin/pytest $(NEEDS_REGISTRY)

quick-tools:
	$(INSTALL) $(QUICK_TOOLS)

interop-quick: debug quick-tools
	$(POSTGRES) install
	$(PYTEST) -m 'not slow'

lint:
	$(INSTALL) runner lint
	cargo fmt --check
	tests/lint-engine.sh
	cargo clippy --locked --workspace --all-targets -- -D warnings
	.tools/runner/bin/ruff check
	.tools/runner/bin/ruff format --check
	.tools/runner/bin/mypy
	tests/lint-js.sh

watch:
	infra/watch.sh

deploy:
	infra/deploy.sh

bench: release
	$(INSTALL) runner oidc baseline baseline-server litellm-proxy
	$(POSTGRES) install
	A2A_GATEWAY_BIN=$(CURDIR)/target/release PYTHONPATH=tests/interop:tests $(OFFLINE) .tools/runner/bin/python -m bench $(BENCH)

# SEED=N replays one seed and prints what happened.
simulate: release
	target/release/simulation $(if $(SEED),replay $(SEED),seeds $(SEEDS))

soak: release
	$(INSTALL) runner
	$(POSTGRES) install
	A2A_GATEWAY_BIN=$(CURDIR)/target/release $(PYTEST) -s tests/interop/test_soak.py

fuzz: release
	target/release/simulation fuzz 1000000

# Deploys over the release that wrote format 1, which it builds from the git history.
upgrade: debug
	mkdir -p .tools/format-1
	git archive d3378fe | tar -x -C .tools/format-1
	cargo build --locked --workspace --manifest-path .tools/format-1/Cargo.toml
	OLD_BINARIES=$(CURDIR)/.tools/format-1/target/debug cargo test --locked --workspace --test e2e upgrade:: -- --ignored

.PHONY: debug release
# The tests turn on more features in shared crates. Built apart, the AWS SDKs would compile twice.
debug:
	cargo build --locked --workspace --bins --tests

release:
	cargo build --locked --workspace --release
