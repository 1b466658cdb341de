"""Run the storage, engine and launcher tests on real Windows Python, under Wine. Use `make windows`.

It needs `wine` and `micromamba`. Python comes from conda-forge and the wheels from PyPI, into .cache/windows.
Arguments go to pytest.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent.parent
CACHE = ROOT / ".cache" / "windows"
PYTHON = CACHE / "python"
PACKAGES = PYTHON / "Lib" / "site-packages"
TESTS = "tests/storage tests/probes/engine tests/probes/data/test_tensors.py tests/cli/test_launcher.py"
# Wine's own versions of these lack functions that torch calls as it is imported. They remain the second choice, for
# programs outside Python's folder, such as a virtual environment's.
NATIVE_LIBRARIES = ("msvcp140", "vcruntime140", "vcruntime140_1", "concrt140", "ucrtbase")


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def install():
    requirements = Path(__file__).with_name("requirements.txt")
    installed = CACHE / requirements.name
    if installed.exists() and installed.read_text() == requirements.read_text():
        return
    create = ["micromamba", "create", "--yes", "--quiet", "--channel=conda-forge", "--platform=win-64"]
    if not PYTHON.exists():
        subprocess.run([*create, "--prefix", PYTHON, "python=3.11"], check=True)
    # pip would choose dependencies for this platform, so the list names them all.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    platform = ["--platform=win_amd64", "--python-version=3.11"]
    subprocess.run([*pip, *platform, "--upgrade", "--target", PACKAGES, "--requirement", requirements], check=True)
    shutil.copy(requirements, installed)


def main():
    if absent := [program for program in ("wine", "micromamba") if not shutil.which(program)]:
        sys.exit(f"this needs {' and '.join(absent)}")
    install()
    (PACKAGES / "_checkout.pth").write_text(windows_path(ROOT))
    shutil.copy(ROOT / "ignite_dev_debug.pth", PACKAGES)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environment |= {
        "WINEPREFIX": str(CACHE / "wine"),
        "WINEDEBUG": "-all",
        "WINEPATH": windows_path(PYTHON / "Library" / "bin"),
        "WINEDLLOVERRIDES": ";".join(f"{name}=n,b" for name in NATIVE_LIBRARIES),
        "PYTHONPYCACHEPREFIX": windows_path(CACHE / "bytecode"),
    }
    if not (CACHE / "wine").exists():
        setting_up = environment | {"WINEDLLOVERRIDES": "mscoree,mshtml="}  # or it offers to download Mono and Gecko
        subprocess.run(["wine", "wineboot"], env=setting_up, check=True)
    pytest = ["-m", "pytest", "-p", "event_recorder.testing.plugin", "-p", "no:cacheprovider", "--kills=5"]
    command = ["wine", PYTHON / "python.exe", *pytest, "-o", f"testpaths={TESTS}", *sys.argv[1:]]
    # Python cannot start under Wine when its standard streams are plain files, so they are pipes.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as wine:
        while output := wine.stdout.read1():
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    sys.exit(wine.returncode)


if __name__ == "__main__":
    main()
