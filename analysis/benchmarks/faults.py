"""Run a folder of faulty and healthy scripts, recorded and not, and score `check` on them.

The folder holds cases.csv (file, kind, expected_subject), whose scripts take --fixed, and healthy/.
"""

import argparse
import csv
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import event_recorder as er


def run(command: list[str], variables: dict[str, str]) -> tuple[int, list[str]]:
    """The exit status and the output, without clock readings and regardless of how ranks interleave."""
    done = subprocess.run([sys.executable, *command], env=os.environ | variables, capture_output=True, text=True)
    return done.returncode, sorted(re.sub(r"\d+\.\d+ s\b", "", done.stdout).replace("rank", " rank").split())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--keep", type=Path, help="keep the recordings here, and reuse those that exist")
    parser.add_argument("--no-compare", action="store_true", help="do not run the scripts unrecorded as well")
    args = parser.parse_args()
    cases = list(csv.DictReader((args.folder / "cases.csv").read_text().splitlines()))
    scripts = [(case["file"], flags, None if flags else case) for case in cases for flags in ([], ["--fixed"])]
    scripts += [(f"healthy/{path.name}", [], None) for path in sorted(args.folder.glob("healthy/*.py"))]

    def score(script: tuple[str, list[str], dict[str, str] | None]) -> tuple[bool, bool]:
        file, flags, case = script
        command, name, same = [str(args.folder / file), *flags], Path(file).stem + "".join(flags), True
        if not (root / name).exists():
            recorded = run(
                command, {"IGNITE_DEV_DEBUG": "1", "IGNITE_DEV_DEBUG_DIR": str(root), "IGNITE_DEV_DEBUG_RUN": name}
            )
            same = args.no_compare or recorded == run(command, {"IGNITE_DEV_DEBUG": "0"})
        problems = er.load(root / name).check().problems
        right = (
            any(f.kind == case["kind"] and case["expected_subject"] in f.subject for f in problems)
            if case
            else not problems
        )
        verdict = "ok" if right else "MISSED" if case else "FALSE ALARM"
        found = "; ".join(f"{f.kind} ({f.subject}, iteration {f.iteration})" for f in problems)
        print(f"{name:<32}{verdict:<12}{'' if same else 'RESULT CHANGED  '}{found}".rstrip(), flush=True)
        return right, same

    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(2) as pool:
        root = args.keep or Path(temporary)
        results = list(pool.map(score, scripts))
    faulty = [right for (right, _), (*_, case) in zip(results, scripts, strict=True) if case]
    healthy = [right for (right, _), (*_, case) in zip(results, scripts, strict=True) if not case]
    changed = sum(not same for _, same in results)
    print(
        f"\nFound {sum(faulty)} of {len(faulty)} faults; {healthy.count(False)} false alarms in {len(healthy)} "
        "healthy runs."
    )
    if not args.no_compare:
        print(f"Recording changed the output or exit status of {changed} of {len(results)} runs.")
    return int(not all(faulty) or not all(healthy) or changed > 0)


if __name__ == "__main__":
    sys.exit(main())
