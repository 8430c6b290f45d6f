PYTHON ?= python3
BIN := .venv/bin
CPU_INDEX := https://download.pytorch.org/whl/cpu
DEMONSTRATIONS := tpnll/envs/demonstrations.jsonl.gz

.PHONY: demo test lint data

demo: .venv/requirements.txt
	$(BIN)/torchrun train_sft.py --lam 0.1 --out demo --resume
	$(BIN)/python diagnose.py demo
	@printf '\nNext, after `source .venv/bin/activate`:\n'
	@echo '  torchrun train_sft.py --lam 0 --out sft && python diagnose.py sft demo   # compare with plain SFT'
	@echo '  python train_sft.py --data YOUR_EPISODES.jsonl --dry-run                 # see what it would learn'
	@echo '  pip install ".[alfworld]" && python play.py --policy demo --split ood    # let it play'
	@printf '\nThe report: %s\n' "$(CURDIR)/demo/diagnosis/report.html"

test: .venv/requirements-dev.txt
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy tpnll experiments examples

# Remake the built-in demonstrations and the held-out wordings, from generated games.
data: .venv/requirements-dev.txt
	rm -f $(DEMONSTRATIONS)
	ALFWORLD_DATA= $(BIN)/python play.py --policy expert --split train --episodes 100 --workers 1 --out $(DEMONSTRATIONS)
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
