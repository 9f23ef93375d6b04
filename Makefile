PYTHON ?= python3
VENV ?= .venv
JOBS ?= 1
SEEDS ?= 0 1 2
# Passed as an environment variable, which preserves its quotes and spaces.
export LAUNCHER

# DVC's stages call `python`, so the environment must come first on PATH.
ACTIVATE = . "$(VENV)/bin/activate" &&
RUN = $(ACTIVATE) shuffletruffle run --jobs $(JOBS) --launcher "$$LAUNCHER"
READY = $(VENV)/installed

.PHONY: demo run full tuned sprint foodvision ui experiments seeds install test test-soak test-slurm test-pretrained \
	test-install test-browser test-postgres bench results

demo: $(READY)
	@$(ACTIVATE) shuffletruffle demo

run: $(READY)
	@$(RUN) --profile quick --lineup study

full: $(READY)
	@$(RUN) --profile full --lineup study

tuned: $(READY)
	@$(RUN) --lineup tuned $(if $(PROFILE),--profile "$(PROFILE)")

sprint: $(READY)
	@$(RUN) --profile sprint --lineup sprint

foodvision: $(READY)
	@git rev-parse --git-dir >/dev/null 2>&1 || { echo 'error: DVC needs a git repository. Run `git init && git add -A && git commit -m Start` here' >&2; exit 1; }
	@$(ACTIVATE) cd foodvision && dvc repro && dvc metrics show

ui: $(READY)
	@$(ACTIVATE) shuffletruffle ui $(if $(PORT),--port $(PORT))

experiments: $(READY)
	@$(ACTIVATE) shuffletruffle experiments

seeds: $(READY)
	@$(ACTIVATE) shuffletruffle seeds $(SEEDS)

test: $(READY)
	$(ACTIVATE) ruff check && ruff format --check && mypy && lint-imports --no-cache && pytest -n 2 --dist loadfile --no-loadscope-reorder

test-soak test-slurm test-pretrained test-install test-browser test-postgres: test-%: $(READY)
	$(ACTIVATE) pytest -m $* $(if $(filter soak,$*),-n 2,-s)

bench: $(READY)
	@$(ACTIVATE) python -m benchmarks $(PARTS)

results: $(READY)
	@$(ACTIVATE) python -m benchmarks.publish

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv "$(VENV)"
	"$(VENV)/bin/python" -m pip install --constraint constraints.txt --editable ".[dev]"
	touch "$@"
