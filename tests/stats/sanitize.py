"""`make sanitize`: build a copy of the kernel with the sanitisers, and run its tests on that copy."""

import importlib.util
import os
import subprocess
import sys
import tempfile

FLAGS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-wrapv"]


def library_path(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def build_and_test():
    from hatch_build import compile_kernel

    environment = os.environ | {
        # The sanitiser must come first, and must find the C++ library through which torch throws.
        "LD_PRELOAD": f"{library_path('libasan.so')} {library_path('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit
        "PYTHONMALLOC": "malloc",
        "STATISTICS_EXAMPLES": "1000",
    }
    with tempfile.TemporaryDirectory() as folder:
        library = compile_kernel(folder, FLAGS)
        if library is None:
            return "The kernel could not be built with the sanitisers."
        return subprocess.run([sys.executable, "-m", __spec__.name, library], env=environment).returncode


def run_tests(library):
    spec = importlib.util.spec_from_file_location("event_recorder.stats._kernel", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    import pytest

    return pytest.main(
        ["tests/stats", "tests/probes/test_odd_tensors.py", "-k", "kernel and not install", "--capture=sys"]
    )


if __name__ == "__main__":
    sys.exit(run_tests(sys.argv[1]) if sys.argv[1:] else build_and_test())
