PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

# Everything about inputs and settings, the models' plain parts, and one stored run that goes on to its end.
QUICK := tests/audio tests/config tests/corpus tests/labels tests/prepare tests/data tests/evaluation tests/prototypes tests/host/test_host.py \
	tests/models/test_models.py tests/training/test_augment.py tests/test_stored.py

.PHONY: install demo quick test lint settings

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/pmam demo exp/demo

quick: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest -q $(QUICK)

settings: $(READY)
	$(BIN)/python docs/settings_page.py > docs/settings.md

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
