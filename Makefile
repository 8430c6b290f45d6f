PYTHON ?= python3
BIN := .venv/bin
CPU_INDEX := https://download.pytorch.org/whl/cpu
DEMONSTRATIONS := tpnll/envs/demonstrations.jsonl.gz
DEMO ?= demo
SEED ?= 0
TRAIN = $(BIN)/python train_sft.py --model ibm-granite/granite-4.0-350m --data $(DEMO)/log.jsonl --seed $(SEED) \
	--batch-size 2 --max-steps 28 --save-every 28 --resume
RECORD = ALFWORLD_DATA= $(BIN)/python play.py --policy expert --workers 1

.PHONY: demo test lint data

# A model is tuned on a log that calls two of its four tools. Does it still call, ask and decline?
demo: .venv/requirements.txt
	$(BIN)/python examples/bank.py $(DEMO)
	$(TRAIN) --lam 0 --out $(DEMO)/sft
	$(TRAIN) --objective relabel --out $(DEMO)/relabel
	$(BIN)/python diagnose.py $(DEMO)/sft $(DEMO)/relabel --replay $(DEMO)/test.jsonl --verdict-only \
		--kinds uncalled,missing,unserved --max-new-tokens 48 --out $(DEMO)/diagnosis

test: .venv/requirements-dev.txt
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy tpnll experiments examples

# Remake the built-in demonstrations and the held-out wordings, from generated games.
data: .venv/requirements-dev.txt
	rm -f $(DEMONSTRATIONS)
	$(RECORD) --split train --episodes 100 --out $(DEMONSTRATIONS)
	ALFWORLD_DATA= $(BIN)/python play.py --split ood --list-tasks > tpnll/envs/held_out_tasks.txt

# Without a GPU, take torch's CPU build if it is on offer: the default one brings several GB of CUDA.
.venv/requirements.txt: requirements.txt
	test -d .venv || $(PYTHON) -m venv .venv
	command -v nvidia-smi > /dev/null || $(BIN)/pip install -q --retries 0 --timeout 10 --no-deps \
		--index-url $(CPU_INDEX) "$$(grep '^torch==' $<)" 2> /dev/null || true
	$(BIN)/pip install -q -r $<
	cp $< $@

.venv/requirements-dev.txt: requirements-dev.txt .venv/requirements.txt
	$(BIN)/pip install -q -r $<
	cp $< $@
