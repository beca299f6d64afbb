import ckpt
from ckpt.api.checkpoint import source_of
from ckpt.edits.view import View
from ckpt.frameworks.in_memory import InMemory

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def in_memory(tensors):
    return ckpt.Checkpoint(InMemory(tensors))


class Counting(View):
    """Counts the bytes that are asked of a checkpoint, and the most that are asked at once."""

    def __init__(self, checkpoint):
        super().__init__(source_of(checkpoint))
        self.total = self.most = 0

    def _note(self, arrays):
        size = sum(max(array.nbytes, 1) for array in arrays)
        self.total, self.most = self.total + size, max(self.most, size)
        return arrays

    def fill(self, requests, advance=lambda count: None):
        self._note([request.out for request in requests])
        super().fill(requests, advance)

    def load(self, keys, advance=lambda count: None):
        return self._note(super().load(keys, advance))

    def borrow(self, keys):
        return self._note(super().borrow(keys))

    def chunks(self, key, max_elements):
        for start, array in super().chunks(key, max_elements):
            yield start, self._note([array])[0]

    def chunks_of(self, key, box, max_elements):
        for start, array in super().chunks_of(key, box, max_elements):
            yield start, self._note([array])[0]


def flip(prefix, needle):
    """Damage the place in a bundle's data where these bytes are."""
    (file,) = prefix.parent.glob(f"{prefix.name}.data-*")
    data = bytearray(file.read_bytes())
    data[data.index(needle)] ^= 1
    file.write_bytes(data)
