VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
# uv downloads PYTHON if it is missing. Any version can install uv and run the broker.
PYTHON_TAG := $(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)' 2>/dev/null)
BOOTSTRAP_PYTHON := $(if $(PYTHON_TAG),$(PYTHON),python3)
PORT ?= 9092

# Each checkout has its own environments, which uv fills with hard links into its shared cache.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/chirpwatch
UV := $(CACHE)/uv/bin/uv
WHEELS := $(CACHE)/wheels-$(or $(PYTHON_TAG),cpython-$(subst .,,$(VERSION)))
DEMO_ENV := .venv-demo
TEST_ENV := .venv-test
PESUMMARY_ENV := .venv-pesummary

.PHONY: demo test lint check-install benchmark kafka arrakis

demo: $(DEMO_ENV)/installed
	$(DEMO_ENV)/bin/chirpwatch demo

test: $(TEST_ENV)/installed $(PESUMMARY_ENV)/installed
	OMP_NUM_THREADS=1 CHIRPWATCH_PESUMMARY_PYTHON=$(CURDIR)/$(PESUMMARY_ENV)/bin/python \
		$(TEST_ENV)/bin/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# mypy and import-linter cannot follow an editable install's import hook, so they get links.
lint: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/ruff check .
	$(TEST_ENV)/bin/ruff format --check .
	mkdir -p build/typing/chirpwatch
	ln -sf $(addprefix ../../../,kernels models stream training) build/typing/chirpwatch/
	MYPYPATH=build/typing $(TEST_ENV)/bin/mypy -p chirpwatch
	PYTHONPATH=build/typing $(TEST_ENV)/bin/lint-imports --cache-dir build/import-linter

check-install: | $(UV)
	UV=$(UV) UV_PYTHON=$(PYTHON) .ci/check-install

benchmark: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python benchmarks/cpu.py $(ARGS)

kafka:
	PYTHONPATH=devtools $(BOOTSTRAP_PYTHON) -u -m support.serve_kafka $(PORT)

arrakis: PORT = 31206
arrakis: $(DEMO_ENV)/arrakis-installed
	PYTHONPATH=devtools $(DEMO_ENV)/bin/python -u -m support.serve_arrakis $(PORT) $(FILES)

$(UV):
	$(BOOTSTRAP_PYTHON) -m venv $(CACHE)/uv
	$(CACHE)/uv/bin/pip install --quiet uv

$(DEMO_ENV)/installed: setup.cfg pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --python $(@D) --editable .
	touch $@

$(DEMO_ENV)/arrakis-installed: $(DEMO_ENV)/installed
	$(UV) pip install --python $(@D) --editable '.[arrakis]' 'arrakis-server>=0.17'
	touch $@

$(TEST_ENV)/installed: setup.cfg pyproject.toml | $(UV) $(WHEELS)/built
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --python $(@D) --find-links $(WHEELS) \
		--build-constraints build-constraints.txt --editable '.[train,eob,test]'
	touch $@

# PESummary reads the samples file in one test, and needs older NumPy and Matplotlib releases.
$(PESUMMARY_ENV)/installed: | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D) 'pesummary>=1.8'
	touch $@

# These take minutes to compile, and far longer past -O1. They are kept here because
# uv builds them again whenever an index does not let it revalidate their sources.
$(WHEELS)/built: | $(UV)
	@command -v gsl-config >/dev/null || { \
		echo "pyseobnr needs GSL: apt install libgsl-dev, or brew install gsl" >&2; exit 1; }
	CFLAGS=-O1 $(UV) tool run --python $(PYTHON) --from 'pip>=26' pip wheel --no-deps \
		--wheel-dir $(@D) --build-constraint build-constraints.txt pygsl-lite pyseobnr
	touch $@
