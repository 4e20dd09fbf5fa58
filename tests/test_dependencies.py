import ast
import inspect
import re
import sys
import tomllib
from importlib import import_module
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
# pytest's `pythonpath` setting lets every test directory import these modules.
SHARED_TEST_MODULES = {"forked_process", "gaussian_posterior"}
PROJECT_PACKAGES = {"gpstudy", "gpstudy_models", "benchmarks", "tests", *SHARED_TEST_MODULES}


def parse_package_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


@pytest.fixture(scope="module")
def providers():
    return packages_distributions()


@pytest.mark.parametrize(
    ("directory", "extras"),
    [
        ("gpstudy", []),
        ("models", []),
        ("examples", []),
        ("tests", ["dev"]),
        ("benchmarks", ["dev", "bench"]),
    ],
)
def test_every_imported_package_is_declared(providers, directory, extras):
    declared = set(map(parse_package_name, PROJECT["dependencies"]))
    for extra in extras:
        declared.update(map(parse_package_name, PROJECT["optional-dependencies"][extra]))
    paths = list((ROOT / directory).rglob("*.py"))
    known = PROJECT_PACKAGES | sys.stdlib_module_names
    undeclared = {
        (module, path.name)
        for path in paths
        for module in set(iter_imported_modules(path)) - known
        if declared.isdisjoint(map(parse_package_name, providers.get(module, [module])))
        and not path.with_name(f"{module}.py").exists()
    }
    assert paths
    assert not undeclared


AUDITED_LIBRARIES = re.compile(r"arviz\w*|pymc|pytensor|nutpie|numba")
# Modules in their library's documentation. Any of their names without a leading "_" is allowed.
DOCUMENTED_MODULES = {
    "arviz",
    "arviz_base",
    "arviz_plots",
    "arviz_stats",
    "numba",
    "numba.extending",
    "numba.types",
    "nutpie",
    "pymc",
    "pymc.gp",
    "pymc.gp.cov",
    "pymc.gp.mean",
    "pymc.math",
    "pymc.variational",
    "pytensor",
    "pytensor.compile",
    "pytensor.gradient",
    "pytensor.graph",
    "pytensor.graph.basic",
    "pytensor.graph.replace",
    "pytensor.graph.traversal",
    "pytensor.tensor",
    "pytensor.tensor.elemwise",
    "pytensor.tensor.linalg",
    "pytensor.tensor.random.basic",
}
# Documented names in modules that also have undocumented ones.
DOCUMENTED_NAMES = {
    "arviz_stats.base.array_stats",
    "pymc.logprob.transformed_conditional_logp",
    "pytensor.tensor.random.op.RandomVariable",
    "pytensor.xtensor.type.XTensorType",
    "pytensor.xtensor.type.as_xtensor",
}
# tests/simulation/test_fallbacks.py tests each of these with an undocumented import missing.
FAST_PATH_MODULES = {
    "gpstudy/simulation/graph/density_template.py",
    "gpstudy/simulation/graph/innovations.py",
    "gpstudy/simulation/draws/native.py",
    "gpstudy/simulation/graph/stacking.py",
}


def list_library_names(source):
    """Return the audited libraries' dotted names that `source` imports or reads as attributes."""
    nodes = list(ast.walk(ast.parse(source)))
    names, aliases = set(), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                names.add(prefix + alias.name)
                aliases[alias.asname or alias.name] = prefix + alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            head, _, attributes = text.partition(".")
            if head in aliases:
                names.add(f"{aliases[head]}.{attributes}")
    return {name for name in names if AUDITED_LIBRARIES.fullmatch(name.partition(".")[0])}


def is_documented(name):
    parts = name.split(".")
    if any(re.match(r"_[^_]", part) for part in parts):
        return False
    for index in range(1, len(parts)):
        module, member = ".".join(parts[:index]), ".".join(parts[: index + 1])
        # An attribute takes precedence: nutpie.sample is both a function and a submodule.
        parent, attribute = import_module(module), parts[index]
        value = getattr(parent, attribute) if hasattr(parent, attribute) else import_module(member)
        if not inspect.ismodule(value):
            return module in DOCUMENTED_MODULES or member in DOCUMENTED_NAMES
    return any(f"{allowed}.".startswith(f"{name}.") for allowed in DOCUMENTED_MODULES)


def find_undocumented_names(source):
    return {name for name in list_library_names(source) if not is_documented(name)}


def test_only_fast_path_modules_use_undocumented_names():
    paths = [*(ROOT / "gpstudy").rglob("*.py"), *(ROOT / "models").rglob("*.py")]
    undocumented = {
        (relative_path, name)
        for path in paths
        if (relative_path := path.relative_to(ROOT).as_posix()) not in FAST_PATH_MODULES
        for name in find_undocumented_names(path.read_bytes())
    }
    assert undocumented == set()


@pytest.mark.parametrize("path", sorted(FAST_PATH_MODULES))
def test_each_fast_path_module_needs_its_exemption(path):
    assert find_undocumented_names((ROOT / path).read_bytes())


@pytest.mark.parametrize(
    "source",
    [
        "import numba.core.cgutils",
        "from numba.core import cgutils",
        "from numba.extending import _Intrinsic",
        "def load():\n    from pymc.gp.util import stabilize",
        "import pymc as pm\npm.logprob.utils.replace_rvs_by_values",
    ],
)
def test_undocumented_name_is_detected(source):
    assert find_undocumented_names(source)
