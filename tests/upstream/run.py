"""Run other people's code with and without the recorder: Ignite's engine tests and examples, and a MONAI trainer.

Everything is taken from PyPI into .cache/upstream. Use `make upstream`.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import event_recorder as er

HERE = Path(__file__).parent.absolute()
CACHE = HERE.parent.parent / ".cache" / "upstream"
# The examples build their model before they seed, and gymnasium's first reset is unseeded.
SEEDED = """
import functools, runpy, sys, gymnasium, torch
torch.manual_seed(0)
make = gymnasium.make
def seeded(*args, **kwargs):
    environment = make(*args, **kwargs)
    environment.reset(seed=0)
    return environment
gymnasium.make = seeded
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# Only later releases ship their tests, which import this name. Those of later features fail, recorded or not.
PYTEST = """
import sys, pytest, ignite.distributed.comp_models.base as base
vars(base).setdefault("_torch_version_gt_112", True)
sys.exit(pytest.main(["--continue-on-collection-errors", *sys.argv[1:]]))
"""


def pip(*args):
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, args)], check=True, capture_output=True)


def installed(*requirements):
    target = CACHE / requirements[0]
    if not target.exists():
        pip("install", "--no-deps", "--target", target, *requirements)
    return target


def source_of(package, version):
    target = CACHE / f"source-{package}-{version}"
    if not any(target.glob("*.tar.gz")):
        # pip builds the package's metadata, for which an isolated build of MONAI would download torch again.
        options = ["--no-deps", "--no-build-isolation", "--no-binary", package]
        pip("download", *options, "--dest", target, f"{package}=={version}")
        with tarfile.open(next(target.glob("*.tar.gz"))) as archive:
            archive.extractall(target, filter="data")
    return next(path for path in target.iterdir() if path.is_dir())


def both_ways(name, command, libraries, cwd=None, result=lambda done, folder: (done.returncode, done.stdout)):
    def run(switch):
        with tempfile.TemporaryDirectory() as folder:
            variables = {"IGNITE_DEV_DEBUG": switch, "IGNITE_DEV_DEBUG_DIR": folder, "IGNITE_DEV_DEBUG_STRICT": "1"}
            variables |= {"PYTHONPATH": os.pathsep.join(map(str, libraries)), "OMP_NUM_THREADS": "1"}
            arguments = [sys.executable, *(str(part).replace("{folder}", folder) for part in command)]
            done = subprocess.run(
                arguments, cwd=cwd or folder, env=os.environ | variables, capture_output=True, text=True
            )
            steps = er.load(folder).row_count("steps") if switch == "1" and any(Path(folder).rglob("*.parquet")) else 0
            return done, result(done, Path(folder)), steps

    with ThreadPoolExecutor(2) as pool:
        (_, plain, _), (done, recorded, steps) = pool.map(run, ("0", "1"))
    fine = plain == recorded and steps > 0  # two runs that fail to start are the same, too
    last = "".join(done.stdout.splitlines()[-1:])
    print(f"{'same' if fine else 'DIFFERENT':<10}{name}: {steps:,} steps recorded; {last}", flush=True)
    if not fine:
        print(done.stdout[-6000:], done.stderr[-3000:])
    return fine


def outcomes(done, folder):
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    return {(case.get("classname"), case.get("name")): [child.tag for child in case] for case in cases}


def engine_tests(version, tests_from):
    source = source_of("pytorch-ignite", tests_from)
    library = installed(f"pytorch-ignite=={version}")
    options = ["-q", "-p", "no:cacheprovider", "-m", "not distributed and not tpu", "--junitxml={folder}/junit.xml"]
    with tempfile.TemporaryDirectory() as tests:  # away from the source's own copy of the package
        os.symlink(source / "tests", Path(tests) / "tests")
        command = ["-c", PYTEST, "tests/ignite/engine", "--rootdir=.", "-c", os.devnull, *options]
        return both_ways(f"engine tests of {tests_from} on Ignite {version}", command, [library], tests, outcomes)


def main():
    gym = installed("gymnasium", "farama-notifications", "cloudpickle")
    examples = source_of("pytorch-ignite", "0.5.5") / "examples" / "reinforcement_learning"
    results = [
        both_ways(name, ["-c", SEEDED, examples / name, "--max-episodes", "40", "--log-interval", "10"], [gym])
        for name in ("reinforce.py", "actor_critic.py")
    ]
    results.append(both_ways("MONAI SupervisedTrainer", [HERE / "monai_trainer.py"], [installed("monai")]))
    results += [engine_tests("0.5.5", "0.5.5"), engine_tests("0.4.13", "0.5.5")]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
