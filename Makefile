PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test bench bench-fleet model

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q agent common server
	touch $@

demo: $(INSTALLED)
	$(BIN)/ids-server demo

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.run

bench-fleet: $(INSTALLED)
	$(BIN)/python -m benchmarks.fleet

# Rebuilds the default model. docs/model-card.md lists the contents of DATA. Recording lab traffic requires root.
LABS := build/lab-0 build/lab-1
PUBLIC := $(foreach class,benign portscan ddos dos bruteforce,$(LABS:=/$(class)))

build/lab-%: | $(INSTALLED)
	$(BIN)/python -m lab $@.partial --seed $*
	mv $@.partial $@

model: $(INSTALLED) $(LABS)
	$(BIN)/ids-server pretrain $(addprefix $(DATA)/,flows/cicids2017 flows/cicids2017_improved captures/benign captures/attack) \
		$(LABS) $(addprefix --public ,$(PUBLIC)) --classes portscan,ddos,dos,bruteforce -o common/model/default.model
