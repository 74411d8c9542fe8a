"""Everything that is imported is declared where it is installed, and no test imports another."""

import ast
import shlex
import sys
import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from jaxzero._plan.cli import main
from tests.support import ROOT
from tests.support.checkpoints import stored

pytestmark = pytest.mark.any_jax

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
MODULE_OF = {
    "gcp-storage-emulator": "gcp_storage_emulator",
    "orbax-checkpoint": "orbax",
    "universal-pathlib": "upath",
}


def declared(extras):
    modules = {Requirement(line).name for line in PROJECT["dependencies"]}
    for requirement in (Requirement(line) for extra in extras for line in EXTRAS[extra]):
        name = requirement.name
        modules |= (
            declared(requirement.extras) if name == "jaxzero" else {MODULE_OF.get(name, name)}
        )
    return modules


def imported(folder):
    """The modules of import statements, and those given to `optional`."""
    stated, lazy = set(), set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import(names=names):
                    stated |= {alias.name.partition(".")[0] for alias in names}
                case ast.ImportFrom(module=str(module), level=0):
                    stated.add(module.partition(".")[0])
                case ast.Call(func=ast.Name(id="optional"), args=[ast.Constant(value=module), *_]):
                    lazy.add(module.partition(".")[0])
    return stated - sys.stdlib_module_names - {"jaxzero"}, lazy


def test_the_package_imports_what_it_declares():
    stated, lazy = imported("jaxzero")
    assert stated <= declared([])
    assert lazy == declared(["checkpoint", "hub"]) - declared([])


@pytest.mark.parametrize(
    ("folder", "extras"),
    [("examples", ["frameworks"]), ("benchmarks", ["frameworks", "peers"]), ("tests", ["dev"])],
)
def test_the_rest_imports_only_what_is_declared(folder, extras):
    examples = [*(ROOT / "examples").iterdir(), *(ROOT / "examples" / "short").iterdir()]
    own = {path.stem for path in examples} | {"benchmarks", "tests"}
    assert imported(folder)[0] - own - declared(extras) == set()


def imports_of_ours(path):
    """The full names that a file imports from `tests` and `benchmarks`."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names |= {prefix + alias.name for alias in node.names}
    return {name for name in names if name.partition(".")[0] in ("tests", "benchmarks")}


def test_tests_share_code_only_through_support_and_the_workloads():
    for path in (ROOT / "tests").rglob("*.py"):
        allowed = "benchmarks." if path.parent.name == "benchmarks" else "benchmarks.workloads."
        assert all(x.startswith(("tests.support.", allowed)) for x in imports_of_ours(path)), path


def test_benchmarks_import_nothing_from_the_tests():
    for path in (ROOT / "benchmarks").rglob("*.py"):
        assert all(x.startswith("benchmarks.") for x in imports_of_ours(path)), path


def test_examples_import_nothing_from_the_tests_or_the_benchmarks():
    for path in (ROOT / "examples").rglob("*.py"):
        assert not imports_of_ours(path), path


def test_a_missing_extra_gives_a_command_for_the_declared_versions(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    assert main(["export", str(stored(1)), str(tmp_path / "out")]) == 1
    assert shlex.split(capsys.readouterr().err.partition("pip install")[2]) == EXTRAS["checkpoint"]
    for requirement in map(Requirement, EXTRAS["checkpoint"]):
        assert version(requirement.name) in requirement.specifier
