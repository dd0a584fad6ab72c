PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
LIGHT := .venv/.light

.PHONY: demo test test-slow test-offline test-oldest lint docs gpu

# Fusion, then DPO with the same labels and settings, then the two side by side. Answers of a word need a low beta.
DEMO := --learning_rate 5e-5 --loss_type sigmoid_norm --beta 0.5
demo: $(LIGHT)
	TQDM_DELAY=3 $(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		recipes/infifpo.py --config recipes/configs/infifpo_demo.yaml --unlabeled_dataset_name generated:unlabeled \
		$(DEMO) --output_dir runs/fusion
	$(BIN)/hf-optim dpo $(DEMO) --output_dir runs/dpo_baseline
	$(BIN)/hf-optim report runs/fusion runs/dpo_baseline --output runs/fusion_and_dpo.png

test: $(READY)
	$(BIN)/pytest -n 2 -q -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -n 2 -q -m slow

test-offline: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/pytest -n 2 -q -m "not slow and not real_models"

# Every dependency at its lower bound.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) .ci/oldest.py > .venv-oldest/constraints.txt
	.venv-oldest/bin/pip install --quiet -c .venv-oldest/constraints.txt -e ".[dev]"
	.venv-oldest/bin/pytest -n 2 -q

docs: $(READY)
	$(BIN)/mkdocs build --strict

# With the environment's own Python, whose torch matches its driver.
gpu:
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) -m pytest -o addopts= -n 6 -q -rfEs tests/test_gpu*.py
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/gpu_preference.py
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/gpu.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The demo needs neither the test tools nor the other methods' extras.
$(LIGHT): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[plot]"
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@ $(LIGHT)
