PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --no-compile --constraint constraints.txt --editable
INSTALLED := .venv/.installed
DEV := .venv/.installed-dev
DOCS := .venv/.installed-docs

# For pytest, as in `make test ARGS="tests/audio -x"`.
ARGS ?=
# Each process starts on a run of whole files, so few fixtures are made twice, and then takes over what another has left.
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Everything about inputs and settings, the models' plain parts, and one stored run that goes on to its end.
QUICK := tests/audio tests/config tests/corpus tests/labels tests/prepare tests/data tests/evaluation tests/prototypes tests/host/test_host.py \
	tests/models/test_models.py tests/training/test_augment.py tests/test_stored.py

.PHONY: install demo quick test test-newest test-oldest lint docs settings constraints

install: $(DEV)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Wheels only, so the demo needs no compiler.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) .
	touch $@

$(DEV): pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) ".[dev]"
	touch $@ $(INSTALLED)

$(DOCS): pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) ".[docs]"
	touch $@ $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/pmam demo exp/demo

quick: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/$(PYTEST) -q $(QUICK)

test: $(DEV)
	$(BIN)/$(PYTEST) $(ARGS)

# The two ends of pyproject.toml's ranges, each in a new venv of its own. Only uv can choose the oldest.
test-newest: RESOLUTION := highest
test-oldest: RESOLUTION := lowest-direct
test-newest test-oldest: test-%:
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/pip install uv
	.venv-$*/bin/uv pip install --python .venv-$* --resolution $(RESOLUTION) --editable ".[dev]"
	.venv-$*/bin/$(PYTEST) $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, in site/index.html. A broken link or a docstring that cannot be read fails it.
docs: $(DOCS)
	$(BIN)/mkdocs build --strict

settings: $(DEV)
	$(BIN)/python docs/settings_page.py > docs/settings.md

# Moves every pin to its newest release, for all systems and Pythons at once, except for those that are held here.
# Later releases of backports.strenum, which ai-edge-litert needs, refuse Python 3.11. pip heeds that, and uv does not.
# The download extra needs the older librosa.
HELD := torch==2.14.1 torchvision==0.29.1 librosa==0.11.0 backports.strenum==1.2.8
constraints: | $(BIN)/pip
	$(BIN)/pip install uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --extra docs --universal --python-version 3.11 --output-file constraints.txt \
		--upgrade $(addprefix --upgrade-package ,$(HELD)) --quiet --no-annotate --custom-compile-command "make constraints"
