"""Time ckpt beside its peers and the raw limit: `python -m benchmarks [NAME...]`. Linux only.

Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")

from benchmarks import harness
from benchmarks.registry import BENCHMARKS


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--only", default="", help="a regex for the titles of the races to run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--scale", type=float, default=1, help="of the sizes, where the workload is not a fixed one"
    )
    parser.add_argument(
        "--long-lived",
        action="store_true",
        help="run each race in one ordinary process, shuffled, with no memory touched beforehand",
    )
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--json", type=Path, help="also write the medians here, for the chart")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    return options


def main():
    options, medians = parse(), {}
    run = harness.run_long_lived if options.long_lived else harness.run
    for name in options.names or BENCHMARKS:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            for race in BENCHMARKS[name](Path(folder), options) or []:
                if re.search(options.only, race.title):
                    medians[race.title] = harness.report(race, run(race, options.rounds))
    if options.json:
        options.json.write_text(json.dumps(medians, indent=2))
    sys.exit(f"\nTargets missed: {len(harness.missed)}" if harness.missed else 0)


main()
