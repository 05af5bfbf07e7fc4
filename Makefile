PYTHON ?= python$(file < .python-version)
BIN := .venv/bin

.PHONY: install demo test test-long lint bench schedules fuzz chaos hosts proto

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/fedwarden demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not long"

test-long: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m long

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/run.py $(ONLY)

schedules: install
	cd tests && ../$(BIN)/python -m stress.schedules 10000

fuzz: install
	cd tests && OMP_NUM_THREADS=1 ../$(BIN)/python -m stress.fuzz 100000

# These two make network namespaces of their own, and need no root.
chaos hosts: install
	cd tests && unshare --map-root-user --net --mount ../$(BIN)/python -m stress.$@

proto: install
	PATH="$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto --python_out=proto --mypy_out=proto \
		proto/fedwarden/proto/v1/*.proto
	PATH="$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto --grpc_python_out=proto \
		--mypy_grpc_out=proto proto/fedwarden/proto/v1/federation.proto
