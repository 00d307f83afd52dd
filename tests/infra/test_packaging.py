"""The built distribution. Extras are simulated by hiding the packages that they would not install."""

import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from aether_stack.database.migration_files import get_migrations_directory
from support import ROOT

# Runs outside the checkout, with the wheel first on the path and only the given packages importable.
ISOLATION_PREAMBLE = """
import importlib, pkgutil, sys
wheel, hidden = sys.argv[1], set(sys.argv[2].split())
sys.path.insert(0, wheel)
sys.modules.update(dict.fromkeys(hidden - set(sys.modules)))
def import_packages(*packages):
    for package in map(importlib.import_module, packages):
        assert package.__file__.startswith(wheel)
        for module in pkgutil.walk_packages(getattr(package, "__path__", []), package.__name__ + "."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
"""
IMPORT_CHECKS_BY_EXTRA = {
    "": (
        "from aether import *\n"
        "import_packages('aether_stack.cli.main', 'aether_stack.cli.commands', 'aether.wire')"
    ),
    "ingest": "import_packages(*(f'aether_ingest.{part}' for part in ('app', 'api', 'jobs', 'ingestion')))",
    "dashboard": "import_packages('aether_dashboard.app')",
    "server": "import_packages('aether_stack')",
    "langgraph": "import_packages('aether.langgraph')",
    "openai-agents": "import_packages('aether.openai_agents')",
}


def build_distribution(target, source, output_directory):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", output_directory]
    subprocess.run(command, cwd=source, check=True)
    return next(output_directory.glob("*.whl" if target == "wheel" else "*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The wheel, built from the sdist as an installer would, and unpacked."""
    directory = tmp_path_factory.mktemp("dist")
    with tarfile.open(build_distribution("sdist", ROOT, directory)) as sdist:
        sdist.extractall(directory / "source", filter="data")
    with zipfile.ZipFile(
        build_distribution("wheel", next((directory / "source").iterdir()), directory)
    ) as archive:
        archive.extractall(directory / "wheel")
    return directory / "wheel"


def resolve_dependencies(extra):
    visited, pending = set(), [("aether-monitoring", extra)]
    while pending:
        name, selected_extra = pending.pop()
        if (name, selected_extra) not in visited:
            visited.add((name, selected_extra))
            for requirement in map(Requirement, metadata.requires(name) or ()):
                if not requirement.marker or requirement.marker.evaluate({"extra": selected_extra}):
                    pending += [
                        (canonicalize_name(requirement.name), child_extra)
                        for child_extra in ("", *requirement.extras)
                    ]
    return {name for name, _ in visited}


@pytest.fixture(scope="module")
def distributions_by_package():
    return metadata.packages_distributions()


def run_with_extra(extra, wheel, distributions_by_package, code):
    installed = resolve_dependencies(extra)
    hidden = [
        name
        for name, sources in distributions_by_package.items()
        if installed.isdisjoint(map(canonicalize_name, sources))
    ]
    command = [sys.executable, "-c", ISOLATION_PREAMBLE + code, wheel, " ".join(hidden)]
    return subprocess.run(command, cwd=wheel.parent, capture_output=True, text=True)


def test_wheel_includes_the_migrations_and_a_checkout_uses_its_source_directory(
    wheel, distributions_by_package
):
    assert get_migrations_directory() == ROOT / "supabase" / "migrations"
    code = "from aether_stack.database.migration_files import get_migrations_directory as f; print(f())"
    packaged = Path(run_with_extra("server", wheel, distributions_by_package, code).stdout.strip())
    assert packaged.is_relative_to(wheel)
    assert {path.name: path.read_bytes() for path in packaged.iterdir()} == {
        path.name: path.read_bytes() for path in get_migrations_directory().iterdir()
    }


@pytest.mark.parametrize("extra", IMPORT_CHECKS_BY_EXTRA)
def test_base_install_and_each_extra_import_in_isolation(extra, wheel, distributions_by_package):
    result = run_with_extra(extra, wheel, distributions_by_package, IMPORT_CHECKS_BY_EXTRA[extra])
    assert result.returncode == 0, result.stderr


def test_serve_on_the_base_install_reports_the_missing_extra(wheel, distributions_by_package):
    result = run_with_extra(
        "",
        wheel,
        distributions_by_package,
        "from aether_stack.cli.main import main; sys.exit(main(['serve']))",
    )
    assert result.stderr.startswith("error: this command needs the `server` extra")
