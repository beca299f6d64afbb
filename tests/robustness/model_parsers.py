"""Where the parsers of exported models meet their bytes. See parsers.py."""

from fixtures.model_values import MODELS
from tests.robustness.forging import written
from tests.support import FIXTURES

_FILES = {
    "graph": "frozen.pb",
    "onnx": "m.onnx",
    "tflite": "m.tflite",
    "gguf": "m.gguf",
    "tflite_sparse": "sparse.tflite",
}


def _whole_file(name):
    return (FIXTURES / "models" / name).read_bytes(), lambda at, data: written(at / name, data)


MODEL_PARSERS = {format: _whole_file(name) for format, name in _FILES.items()}
#: What each parser's sound input holds.
MODEL_VALUES = {format: MODELS[name] for format, name in _FILES.items()}
