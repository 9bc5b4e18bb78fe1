PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo
SITE ?= controlpanel
PORT ?= 8000
# Twice the cores of a small machine, because live tests spend half of their time waiting.
WORKERS ?= 4
SITES := controlpanel monitoring hosting
SETTINGS = testproject.$(or $(filter $(SITES),$(SITE)),$(error SITE must be one of: $(SITES))).settings
PYTEST = $(VENV)/bin/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder

# The tests start Python hundreds of times. Without cached bytecode, each start would compile Django.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo traffic test test-all lint docs bench

demo: $(DEMO_VENV)/.installed
	$(DEMO_VENV)/bin/python manage.py demo --settings $(SETTINGS) --port $(PORT)

traffic: $(DEMO_VENV)/.installed
	$(DEMO_VENV)/bin/python manage.py traffic --settings $(SETTINGS)

test: $(VENV)/.installed-test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.installed-test
	$(PYTEST) $(ARGS)

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/python -m django makemigrations ratelimits --check --dry-run --settings tests.settings

docs: $(VENV)/.installed-lint
	$(VENV)/bin/mkdocs build --strict

bench: $(VENV)/.installed-test $(VENV)/.installed-bench
	$(VENV)/bin/python -m tests.benchmarks $(ARGS)

$(DEMO_VENV)/.installed: pyproject.toml | $(DEMO_VENV)/bin/pip
	$(DEMO_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# One stamp for each extra, so that a target installs only what it needs.
$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

$(sort $(VENV)/bin/pip $(DEMO_VENV)/bin/pip):
	$(PYTHON) -m venv $(@:/bin/pip=)
