import re
import subprocess
import sys
import tomllib
from importlib import import_module, metadata

import pytest
import yaml
from builders import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from surface import gathered

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def ranges(lines):
    return {canonicalize_name(need.name): need.specifier for need in map(Requirement, lines)}


def test_the_conda_environment_asks_for_what_pyproject_does():
    *conda, pip = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    listed = ranges([*conda, *(line for line in pip["pip"] if line != "-e .")])
    assert listed.pop("python") == PROJECT["requires-python"]
    del listed["pip"]
    renamed = {"pytorch": "torch", "matplotlib-base": "matplotlib"}
    assert {renamed.get(k, k): v for k, v in listed.items()} == ranges(PROJECT["dependencies"])
    assert "-e ." in pip["pip"]


def test_every_dependency_is_pinned_within_its_range():
    pins = ranges((ROOT / "constraints.txt").read_text().splitlines())
    wanted = ranges(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"])
    for name, allowed in wanted.items():
        (pin,) = pins[name]
        assert pin.operator == "==" and pin.version in allowed
    assert pins["torch"] == "==2.13.0"


def test_importing_the_package_and_its_command_loads_nothing_heavy():
    script = "import sys, workbench.cli; print(*sys.modules, sep='\\n')"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers", "numpy", "pandas", "matplotlib"} & set(loaded)
    assert import_module("workbench").__version__ == metadata.version(PROJECT["name"])


@pytest.mark.parametrize(
    "module",
    [
        "models",
        "weights",
        "weights.genesis",
        "weights.wbk",
        "reports",
        "notebook",
        "step35",
        "inside",
        "link",
        "ggufio",
        "convert",
        "tokenizer",
        "tokenizer.levels",
        "plots",
        "widgets",
    ],
)
def test_every_public_name_is_documented(module):
    documented = re.findall(r"`(?:\w+\.)*(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert not set(gathered(import_module(f"workbench.{module}"))) - set(documented)
