"""The layout's rules."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import jaxserve

ROOT = Path(__file__).parents[1]
SHARED = ("kernels", "models", "sharding")


def copy_checkout(target):
    for folder in ("jaxserve", *SHARED):
        shutil.copytree(ROOT / folder, target / folder, symlinks=True)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, target)
    return target


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path)


def python(*arguments, cwd=ROOT):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def test_kernels_does_not_shadow_the_package_that_transformers_imports():
    assert not (ROOT / "kernels" / "__init__.py").exists()
    assert not (ROOT / "tests" / "kernels" / "__init__.py").exists()


def test_public_names_resolve_and_the_import_is_light():
    assert all(getattr(jaxserve, name).__name__ == name for name in jaxserve.__all__)
    script = "import sys, jaxserve.generate, jaxserve.convert; print({'jax', 'transformers'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"


def build_wheel(checkout):
    built = python("-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')", cwd=checkout)
    assert built.returncode == 0, built.stderr
    return next((checkout / "dist").iterdir())


def test_the_wheel_holds_one_whole_package(checkout):
    packed = {name for name in zipfile.ZipFile(build_wheel(checkout)).namelist() if ".dist-info/" not in name}
    sources = [
        path.relative_to(ROOT)
        for folder in SHARED
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".json")
    ]
    assert {f"jaxserve/{path}" for path in sources} <= packed
    assert {name.split("/")[0] for name in packed} == {"jaxserve"}


@pytest.mark.parametrize("file", ["kernels/paged.py", "kernels/triton/splits.py", "models/decoders/llama.py"])
@pytest.mark.quick_for(file=["kernels/paged.py"])
def test_the_import_check_catches_a_planted_import(checkout, file):
    with (checkout / file).open("a") as source:
        source.write("import jaxserve.engine.scheduling.pages\n")
    checked = python("-c", "from importlinter.cli import lint_imports_command; lint_imports_command()", cwd=checkout)
    assert checked.returncode == 1
    assert "is not allowed to import jaxserve.engine" in checked.stdout
