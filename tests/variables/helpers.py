import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import ckpt


def raw_op(tf, name):
    spelt = {theirs.lower(): theirs for theirs in vars(tf.raw_ops)}
    return getattr(tf.raw_ops, spelt[name.replace("_", "")])


def outcome(op, **arguments):
    """An op's result as NumPy's, or the name of its status code. Either library's op will do."""
    try:
        result = op(**arguments)
    except Exception as error:
        if isinstance(error, ckpt.NotFoundError):
            return "NotFoundError"
        if isinstance(error, ckpt.Error) or hasattr(error, "error_code"):
            return type(error).__name__
        raise
    return list(map(_plain, result)) if isinstance(result, list) else _plain(result)


def _plain(value):
    if not hasattr(value, "numpy"):
        return value
    value = value.numpy()
    return np.array(value, object if isinstance(value, bytes) else None)


@contextmanager
def allocations():
    """Afterwards, `.peak` is the most that was allocated at once, arrays included."""
    found = SimpleNamespace()
    tracemalloc.start()
    try:
        yield found
        found.peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def damage(prefix, values):
    """Flip a bit of the stored bytes of these values."""
    shards = sorted(Path(prefix).parent.glob(f"{Path(prefix).name}.data-*"))
    path = next(shard for shard in shards if values.tobytes() in shard.read_bytes())
    data = bytearray(path.read_bytes())
    data[data.index(values.tobytes())] ^= 1
    path.write_bytes(data)
