VENV := .toolchain/venv
BIN := $(VENV)/bin
KERNELS := $(shell find templates examples python -name '*.cu' -o -name '*.cuh') $(wildcard tests/data/*.cpp tests/data/*.cu)
# One for each of WGMMA, tcgen05 and the CDNA loop.
TARGETS := sm_90a sm_100a gfx950
COVER := --pairwise
# Name a Python whose PyTorch sees a GPU to run the GPU tests too.
TEST_PYTHON ?= .toolchain/torch/bin/python

# Makes two goals side by side. With `make -j`, cargo would be held to make's count of jobs.
both = echo $(1) | xargs -n 1 -P 2 $(MAKE) --no-print-directory

.PHONY: build setup wheel dist docs demo quick test test-full test-dist lint format
.PHONY: test-tools test-build test-python test-emulated

build: setup
	cargo build --release --locked --all-features --bins --examples
	cargo build --release --locked --package warpsmith-emulator

setup:
	@scripts/setup.sh

wheel:
	scripts/wheels.sh x86_64

dist: wheel
	scripts/wheels.sh aarch64
	scripts/sdist.sh dist

test-dist:
	PATH=$$PATH:$(CURDIR)/.toolchain/llvm/bin scripts/try-wheels.sh dist

# The pages keep their places, so their links hold both here and on the site.
docs:
	@scripts/setup.sh docs
	rm -rf target/pages && mkdir -p target/pages
	cp -r README.md CHANGELOG.md LICENSE cache docs examples target/pages
	.toolchain/docs/bin/mkdocs build

demo: build
	@scripts/demo.sh

# In the profile and the groups of the build, with which it then shares the slow build scripts.
lint: setup
	cargo fmt --all --check
	cargo clippy --release --locked --workspace --exclude warpsmith-emulator --all-targets --all-features -- -D warnings
	cargo clippy --release --locked --package warpsmith-emulator -- -D warnings
	cargo clippy --release --locked --no-default-features -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --release --locked --all-features --no-deps
	@$(BIN)/clang-format --dry-run --Werror $(KERNELS)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	.toolchain/lint/bin/actionlint .github/workflows/*.yml examples/ci/workflow.yml

format: setup
	cargo fmt --all
	@$(BIN)/clang-format -i $(KERNELS)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# For example: make quick TARGET=gfx942 FILTER=mxfp4
quick: TARGET ?= sm_90a
quick:
	@scripts/setup.sh tests
	@TEST_PYTHON=$(TEST_PYTHON) scripts/quick.sh $(TARGET) "$(FILTER)"

# Tests keep their kernels apart from the user's.
test test-emulated: export WARPSMITH_CACHE_DIR := $(CURDIR)/target/kernels
# Downloads and pytest would each leave a core idle.
test: setup
	$(call both,test-tools test-build)
	cargo test --release --locked --all-features
	$(call both,test-python test-emulated)

test-tools: docs
	@scripts/setup.sh tests

# This wheel is for this machine alone, and so shares the build's work.
test-build: lint build
	rm -rf target/wheels
	$(BIN)/maturin build --release --locked
	scripts/sdist.sh target/sdist

test-python:
	rm -rf target/site
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target target/site target/wheels/*.whl
	PYTHONPATH=$(CURDIR)/target/site $(BIN)/python -m mypy.stubtest warpsmith._native \
		--mypy-config-file pyproject.toml --allowlist scripts/stubtest-allowlist.txt
	PYTHONPATH=$(CURDIR)/target/site WARPSMITH_TEST_COMMAND=$(CURDIR)/target/release/warpsmith $(TEST_PYTHON) -m pytest

test-emulated:
	for target in $(TARGETS); do target/release/warpsmith check --device emulator:$$target $(COVER) || exit; done

# The lesser targets run the main loops of the others, so the cover is enough for them.
test-full:
	WARPSMITH_TEST_FULL=1 $(MAKE) test COVER= TARGETS="$(TARGETS) gfx942"
	$(MAKE) test-emulated TARGETS="sm_103 sm_120 sm_121 sm_89"
