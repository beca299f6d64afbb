"""Every way to write, crossed with every promise and with each of its options.

`python -m tests.saving.test_every_road ENGINE FOLDER` is one process of a job that runs its cells.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import pytest

from tests.distributed import launching as torch_launching
from tests.frameworks import launching as jax_launching
from tests.resuming import alone
from tests.saving import cells, roads

ALONE = roads.one_process()
#: The roads of each job, what each process calls first, and its launcher.
JOBS = {
    "dask-1": (roads.dask, lambda: None, alone),
    "torch-1": (roads.torch_ranks, torch_launching.join, torch_launching.torch_job(1)),
    "torch-2": (roads.torch_ranks, torch_launching.join, torch_launching.torch_job(2)),
    "jax-2": (roads.jax_processes, jax_launching.join, jax_launching.jax_job(2, 1)),
}


@pytest.mark.parametrize(
    ("road", "cell"),
    [(name, cell) for name, road in ALONE.items() for cell in cells.cells_of(road)],
)
def test_a_cell_holds_or_raises(road, cell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells.run(ALONE[road], cell)


@pytest.mark.heavy
@pytest.mark.parametrize("job", JOBS)
def test_each_cell_of_a_job_holds_or_raises(job, tmp_path):
    engine, size = job.split("-")
    pytest.importorskip(engine)
    runs = JOBS[job][2]("-m", __name__, job, tmp_path)
    assert all(run.returncode == 0 for run in runs), "\n".join(run.stderr for run in runs)
    for rank in range(int(size)):
        outcomes = json.loads((tmp_path / f"outcomes-{rank}").read_text())
        failures = [f"{cell}\n{why}" for cell, why in outcomes.items() if why]
        assert len(outcomes) > len(cells.PROMISES) and not failures, "\n".join(failures)


def main(job, folder):
    roads_of_job, join, _ = JOBS[job]
    join()
    outcomes = {}
    for name, road in roads_of_job().items():
        for cell in cells.cells_of(road):
            os.makedirs(own := f"{folder}/{len(outcomes)}", exist_ok=True)
            os.chdir(own)
            try:
                outcomes[f"{name}, {cell}"] = cells.run(road, cell)
            except (Exception, pytest.fail.Exception):
                outcomes[f"{name}, {cell}"] = traceback.format_exc()
            road.group.together(lambda: None)
    Path(folder, f"outcomes-{road.group.rank}").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
