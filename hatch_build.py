"""Builds the optional kernel, for hatchling. `python hatch_build.py` builds it in place."""

import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension

PACKAGE = Path("event_recorder/stats")
SOURCE = Path(__file__).resolve().parent / PACKAGE / "_kernel.c"
# The name that every Python looks for. Python 3.15 would add the platform to it.
LIBRARY = "_kernel.pyd" if os.name == "nt" else "_kernel.abi3.so"
# Fused multiply-adds would make the last bit depend on the processor. `openmp-simd` needs no OpenMP library.
FLAGS = ["/std:c11"] if os.name == "nt" else ["-O3", "-g0", "-fopenmp-simd", "-ffp-contract=off", "-fno-trapping-math"]


def compile_kernel(folder, flags=()):
    """The library's path in `folder`, or None if it could not be built."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # the kernel relies on the GIL
        return None
    extension = Extension(
        "_kernel",
        [str(SOURCE)],
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=list(flags),
        py_limited_api=True,
        optional=True,
    )
    command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    command.build_lib = command.build_temp = str(folder)
    command.ensure_finalized()
    command.run()
    library = Path(command.get_ext_fullpath("_kernel"))
    return library if library.exists() else None


def build_in_place():
    with tempfile.TemporaryDirectory() as folder:
        library = compile_kernel(folder)
        if library is not None:
            target = SOURCE.with_name(LIBRARY)
            target.unlink(missing_ok=True)  # writing over it would crash a process that has it loaded
            shutil.copy(library, target)
    return library is not None


def platform_tag():
    platform = sysconfig.get_platform()
    if platform.startswith("macosx-"):
        _, version, processor = platform.split("-")
        major = int(version.partition(".")[0])
        if major >= 11:  # installers know no minor versions from then on
            platform = f"macosx-{major}.0-{processor}"
    return platform.replace("-", "_").replace(".", "_")


class KernelHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self.folder = tempfile.TemporaryDirectory()
        if version == "editable":
            build_in_place()
        elif (library := compile_kernel(self.folder.name)) is not None:
            build_data["force_include"][str(library)] = (PACKAGE / LIBRARY).as_posix()
            build_data.update(pure_python=False, tag=f"cp310-abi3-{platform_tag()}")

    def finalize(self, version, build_data, artifact_path):
        self.folder.cleanup()


if __name__ == "__main__":
    sys.exit(None if build_in_place() else "The kernel could not be built. Statistics will be taken with NumPy.")
