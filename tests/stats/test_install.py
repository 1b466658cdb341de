"""The kernel comes with every kind of install, and an install without a compiler works too."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from packaging.tags import mac_platforms

import hatch_build
from event_recorder.stats import kernel

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the project as a fresh clone has it."""
    folder = tmp_path / "source"
    built = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(ROOT / "event_recorder", folder / "event_recorder", ignore=built)
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE", "ignite_dev_debug.pth", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def installed_version(tmp_path, *target, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_paths()["purelib"])
    python = tmp_path / "venv/bin/python"
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    call(python, "-m", "pip", "install", *options, *target, cwd=tmp_path, env=environment)
    return call(python, "-m", "event_recorder", "--version", cwd=tmp_path, env=environment)


def test_an_editable_install_has_the_kernel(tmp_path, source, program):
    program("cc")
    assert "compiled kernel" in installed_version(tmp_path, "--editable", source)


def test_one_wheel_serves_every_python(tmp_path, source, program):
    program("cc")
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    assert "-cp310-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert "event_recorder/stats/_kernel.abi3.so" in archive.namelist()
    assert "compiled kernel" in installed_version(tmp_path, wheel)


def test_an_install_without_a_compiler_falls_back_on_numpy(tmp_path, source):
    assert "NumPy" in installed_version(tmp_path, source, CC=str(tmp_path / "no-compiler"))


def test_the_kernel_has_no_argument_format_that_depends_on_the_headers():
    """Python 3.10 to 3.12 refuse a `#` format from a library that was built with the headers of 3.13 or later."""
    source = hatch_build.SOURCE.read_text()
    formats = re.findall(r'(?:PyArg_Parse|Py_BuildValue|PyObject_Call(?:Function|Method)\b)[^;"]*"(.*?)"', source)
    assert formats
    assert "#" not in "".join(formats)


@pytest.mark.parametrize(
    ("platform", "macos", "processor"),
    [
        ("macosx-15.6-arm64", (15, 6), "arm64"),
        ("macosx-14-arm64", (14, 2), "arm64"),
        ("macosx-10.13-universal2", (13, 0), "x86_64"),
    ],
)
def test_a_wheel_that_is_built_on_macos_can_be_installed_there(monkeypatch, platform, macos, processor):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: platform)
    assert hatch_build.platform_tag() in mac_platforms(macos, processor)


def test_a_free_threaded_python_neither_builds_nor_loads_the_kernel(monkeypatch, tmp_path):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    assert hatch_build.compile_kernel(tmp_path) is None
    module = runpy.run_path(kernel.__file__)
    assert "summarise" not in module
    assert module["backend"]() == "NumPy"
