PYTHON ?= python3
BIN := .venv/bin

.PHONY: study test test-end-to-end lint report bench

study: .venv/installed
	$(BIN)/gpstudy run --out reports/latest --overwrite

test: MARKERS := not end_to_end
test-end-to-end: MARKERS := end_to_end
test test-end-to-end: .venv/installed
	$(BIN)/python -m compileall -q gpstudy  # For subprocesses, if PYTHONDONTWRITEBYTECODE is set.
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "$(MARKERS)"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

report: study
	rm -rf reports/figures
	$(BIN)/gpstudy report reports/latest/results.nc --out reports --markdown --overwrite

bench: .venv/installed
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))' || { \
	  echo "gpstudy needs Python 3.12 or later. Install it, then run: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; \
	  exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
