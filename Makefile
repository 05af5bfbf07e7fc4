PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint proto

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/fedwarden demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

proto: install
	PATH="$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto --python_out=proto --mypy_out=proto \
		proto/fedwarden/proto/v1/*.proto
	PATH="$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto --grpc_python_out=proto \
		--mypy_grpc_out=proto proto/fedwarden/proto/v1/federation.proto
