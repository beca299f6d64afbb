"""Time ckpt beside its peers and the raw limit: `python -m benchmarks [NAME...]`. Linux only."""

import argparse
import json
import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")

from benchmarks.harness import report, run
from benchmarks.history import history
from benchmarks.npz import npz
from benchmarks.objects import jax_states, long_list, restore_small
from benchmarks.optimizer_ops import optimizer_ops
from benchmarks.orbax import orbax
from benchmarks.processes import CHECKS
from benchmarks.pytorch import pytorch
from benchmarks.races import RACES

RACES["history"] = history
RACES["jax"] = jax_states
RACES["long_list"] = long_list
RACES["restore_small"] = restore_small
RACES["npz"] = npz
RACES["orbax"] = orbax
RACES["pytorch"] = pytorch
RACES["optimizer_ops"] = optimizer_ops


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join([*RACES, *CHECKS])}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--json", type=Path, help="also write the medians here, for the chart")
    arguments = parser.parse_args()

    medians = {}
    for name in arguments.names or [*RACES, *CHECKS]:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            if name in CHECKS:
                CHECKS[name](Path(folder), arguments.rounds)
                continue
            for race in RACES[name](Path(folder)):
                medians[race.title] = report(race, run(race, arguments.rounds))
    if arguments.json:
        arguments.json.write_text(json.dumps(medians, indent=2))


main()
