PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin

.PHONY: install demo test lint pytest

install: .venv/.product

demo: .venv/.product
	$(BIN)/stagefit demo

test: .venv/.tools
	$(MAKE) -j2 lint pytest

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Many tests start a process, which would compile every module again if PYTHONDONTWRITEBYTECODE is set.
pytest: .venv/.tools
	$(BIN)/python -m compileall -q pipeline lrs
	$(BIN)/pytest -q -n 2 --dist worksteal

.venv/.product: .python-version pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt -e .
	touch $@

.venv/.tools: .venv/.product requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	command -v chromium || $(BIN)/playwright install chromium
	touch $@
