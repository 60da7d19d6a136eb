VENV := .toolchain/venv
BIN := $(VENV)/bin
KERNELS := $(shell find templates -name '*.cu' -o -name '*.cuh')
# Name a Python that has PyTorch and pytest to run the GPU tests too.
TEST_PYTHON ?= $(BIN)/python

.PHONY: build setup wheel demo test lint format

build: setup
	cargo build --release --locked --all-features --bins --examples

setup:
	@scripts/setup.sh

wheel: setup
	rm -f dist/warpsmith-*.whl
	$(BIN)/maturin build --release --locked --out dist

demo: build
	@scripts/demo.sh

lint: setup
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo clippy --locked --no-default-features -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --locked --no-deps
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: setup
	cargo fmt --all
	$(BIN)/clang-format -i $(KERNELS)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

test: lint build wheel
	cargo test --release --locked --all-features
	rm -rf target/site
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target target/site dist/warpsmith-*.whl
	PYTHONPATH=$(CURDIR)/target/site WARPSMITH_TEST_COMMAND=$(CURDIR)/target/release/warpsmith $(TEST_PYTHON) -m pytest
