"""For each path on its input: open it with 1 GB of memory, and print the outcome and CPU time."""

import json
import os
import resource
import sys
import time
from contextlib import suppress

import ckpt

MEMORY_BYTES = 10**9
GIVE_UP_SECONDS = 30


def attempt(path):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (GIVE_UP_SECONDS, GIVE_UP_SECONDS))
    try:
        ckpt.load_tree(path)
        with ckpt.open(path) as checkpoint:
            ckpt.save("memory://copy", checkpoint, object_graph=True)  # which parses the graph
    except Exception as error:
        return isinstance(error, ckpt.Error), f"{type(error).__name__}: {str(error)[:2000]}"
    return False, "it was read"


if __name__ == "__main__":
    with suppress(ckpt.Error):
        ckpt.load("memory://nothing")  # imports what every child needs
    for line in sys.stdin:
        if not (child := os.fork()):
            print(json.dumps([*attempt(line.strip()), time.process_time()]), flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print(json.dumps([False, f"the process ended with status {status}", 0]), flush=True)
