"""Dask workers save a table by rows, then read it lazily and save it again by columns.

python examples/dask_arrays.py out
python examples/dask_arrays.py s3://bucket/out
"""

import argparse

import dask.array as da
from distributed import Client, LocalCluster

import ckpt


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a folder or URL that all workers can reach")
    folder = parser.parse_args().folder

    table = da.random.default_rng(0).random((8000, 256), "float32", chunks=(2000, -1))
    ckpt.distributed.dask.save(f"{folder}/rows", {"table": table, "step": 100})

    arrays = ckpt.distributed.dask.open(f"{folder}/rows")
    print("stored by rows:", arrays["table"].chunks)
    arrays["table"] = arrays["table"].rechunk((-1, 64))
    ckpt.distributed.dask.save(f"{folder}/columns", arrays)

    again = ckpt.distributed.dask.open(f"{folder}/columns")["table"]
    print("stored by columns:", again.chunks)
    print("equal:", (again == table).all().compute())


if __name__ == "__main__":
    private = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, host="127.0.0.1", **private) as cluster, Client(cluster):
        main()
