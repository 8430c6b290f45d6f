"""The shape of the package: what may import what, and what an import may do."""

import ast
import importlib
import re
import subprocess
import sys
import tomllib
from itertools import chain

import pytest
from support import ROOT
from support.scripted import endpoint

from tpnll import diagnose, play, train_grpo, train_sft
from tpnll.__main__ import COMMANDS
from tpnll.cli import parse

LAYERS = [  # a part imports only from the lines after its own
    ["__main__"],  # the command, and a script's last lines, which no import runs
    ["trl"],
    ["train_sft", "train_grpo", "diagnose", "play", "export"],
    ["diagnosis", "preparation"],
    ["envs"],
    ["swaps"],
    ["agents"],
    ["logs", "outputs", "intervals"],
    *([part] for part in ("plans", "parallel", "models", "runs", "tokens", "probes", "chats", "episodes", "ranks")),
    ["cli"],
    ["perturb", "kernels"],
    ["grammars"],
]
LAYER = {part: i for i, parts in enumerate(LAYERS) for part in parts}
PACKAGE = ROOT / "tpnll"
SOURCES = sorted(
    {*PACKAGE.glob("*/**/*.py"), *PACKAGE.glob("*.py"), *PACKAGE.glob("kernels/*.py")} - {PACKAGE / "__init__.py"}
)


def imported_parts(tree):
    """What some code imports from the package: also inside its functions, and by a name in a string."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"tpnll(\.\w+)+", str(node.value)):
            names.append(node.value)
    return {name.split(".")[1] for name in names if re.match(r"tpnll\.(?!json$)[a-z]", name)}


def python(code):
    return subprocess.run([sys.executable, *code], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_imports_point_one_way():
    for path in SOURCES:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for statement in ast.parse(path.read_text()).body:
            part = "__main__" if ast.unparse(statement).startswith("if __name__ ==") else own
            for other in imported_parts(statement) - {own}:
                assert LAYER[other] > LAYER[part], f"{path} imports {other}"


def test_an_import_by_name_is_seen():
    assert imported_parts(ast.parse('def f(): return import_module("tpnll.swaps.rules")')) == {"swaps"}


def test_these_words_name_one_class_each():
    paths = [*SOURCES, *ROOT.glob("experiments/**/*.py")]
    classes = [name for path in paths for name in re.findall(r"^class (\w+)", path.read_text(), re.M)]
    assert all(classes.count(name) <= 1 for name in ("Log", "Row", "Request", "Sample", "Label", "Swap"))


def test_no_test_imports_another():
    assert not [
        path for path in ROOT.glob("tests/**/*.py") if re.search(r"(from|import) \S*test_\w+ ", path.read_text())
    ]


def test_every_package_that_we_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *chain(*project["optional-dependencies"].values())]
    declared = {re.match(r"[\w-]+", requirement)[0].lower() for requirement in listed}
    for path in {*PACKAGE.rglob("*.py"), *PACKAGE.glob("kernels/*.py")}:
        source = path.read_text()
        modules = re.findall(r'^\s*(?:from (\w+)[\w.]* import|import (\w+))|need\("(\w+)', source, re.M)
        for module in {"".join(groups) for groups in modules} - sys.stdlib_module_names - {"tpnll"}:
            package = {"Stemmer": "pystemmer", "fast_downward": "fast-downward-textworld"}.get(module, module)
            assert package in declared, f"{path} imports {module}"


def test_diagnosing_a_remote_agent_does_not_import_torch(tmp_path):
    code = (
        "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules)); "
        "runpy.run_path('diagnose.py', run_name='__main__')"
    )
    with endpoint(lambda *_: "Which?") as (url, _):
        agents = f"--agent examples/hasty_agent.py --base-url {url} --model m --judge j"
        printed = python(["-c", code, *f"{agents} --data examples/support.jsonl --out {tmp_path}".split()])
    assert "ignores its task" in printed and printed.endswith("False\nFalse\n")  # the diagnosis, and its supervisor


def test_an_environments_worker_does_not_import_torch():
    modules = "tpnll.envs.worker, tpnll.envs.alfworld, tpnll.envs.scienceworld, tpnll.envs.webshop"
    assert python(["-c", f"import sys, {modules}; print('torch' in sys.modules)"]) == "False\n"


def test_the_commands_help_imports_nothing_heavy():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from tpnll.__main__ import main; main()"
    *page, modules = python(["-c", code, "--help"]).splitlines()
    assert not {"torch", "transformers", "numpy"} & set(modules.split())
    for command, (script, _) in COMMANDS.items():
        assert (PACKAGE / f"{script}.py").is_symlink() and any(line.split()[:1] == [command] for line in page)


def test_importing_the_loss_leaves_the_users_logging_alone():
    state = "print(t.get_verbosity(), t.is_progress_bar_enabled(), logging.root.level, logging.root.handlers)"
    code = f"import logging; from transformers import logging as t; {state}; import tpnll.train_sft; {state}"
    before, after = python(["-c", code]).splitlines()
    assert before == after


@pytest.mark.parametrize(
    ("script", "first"), [(train_sft, "--lam"), (train_grpo, "--k"), (diagnose, "--limit"), (play, "--policy")]
)
def test_help_comes_in_groups_with_the_method_first(script, first, capsys):
    with pytest.raises(SystemExit):
        parse(script.Settings, None, ["--help"])
    groups = re.findall(r"^([A-Z].*):\n  (\S+)", capsys.readouterr().out, re.M)
    assert len(groups) >= 3 and groups[0][1] == first


def test_every_public_name_in_the_docs_exists():
    rows = re.findall(r"^\| `(tpnll[\w.]*)` \| (.+?) \|", (ROOT / "docs/api.md").read_text(), re.M)
    assert len(rows) > 5
    for module, names in rows:
        assert all(hasattr(importlib.import_module(module), name) for name in re.findall(r"`(\w+)`", names)), module


def test_every_link_in_the_docs_leads_somewhere():
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings], (
                    page.name,
                    anchor,
                )
