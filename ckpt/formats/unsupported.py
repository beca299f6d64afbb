"""Formats that ckpt knows of and cannot read or write, and what to do instead.

They are looked at last, so a plugin for one of them takes its place.
"""

import re

#: From protocol 2 on a pickle has a version; before, it usually starts with a container or a class.
_PICKLE = rb"\x80[\x02-\x05]|\([dl]p\d+\n|[}\]]q[\x00\x01]|c[\w.]+\n\w+\n[pq]"

_UNSUPPORTED = {
    _PICKLE: "a Python pickle, which is not supported, since loading one can run any code; "
    "if you trust it, unpickle it yourself and pass the arrays to ckpt.save",
    rb'\s*\{.*"(weightsManifest|modelTopology)"': "a TensorFlow.js model, which needs a plugin; "
    "install the one in ckpt's examples/tfjs_plugin",
    rb"(node|saved_model_schema_version)\s*[{:]": "a TensorFlow graph as text, which is not "
    "supported; write it with as_text=False",
}

#: Suffixes that promise something other than a bundle, and what to do instead.
UNWRITABLE_SUFFIXES = {
    ".keras": "a whole Keras model, which ckpt cannot write; for weights that Keras loads, "
    "end the name in .h5 and pass format='keras' (--format keras)",
    ".bin": "no one format; for a PyTorch state dict pass format='torch' (--format torch)",
    ".npy": "a single NumPy array; end the name in .npz",
    ".gguf": "GGUF, which ckpt cannot write; try .safetensors",
    ".onnx": "an ONNX model, which ckpt cannot write; try .safetensors",
    ".zarr": "Zarr, which ckpt cannot write; try .h5",
    ".pb": "a TensorFlow graph, which ckpt cannot write; drop the suffix to write a bundle",
    ".index": "one file of a bundle; drop the suffix to name the bundle's prefix",
}

#: What else a bundle's name may suggest. Such names are only warned of, as 0.1 wrote them.
MISLEADING_SUFFIXES = {
    "a PyTorch file": (".pth.tar", ".pt.tar", ".torch", ".pytorch", ".ptl", ".pte", ".pt2"),
    "safetensors": (".safetensor", ".safetenors", ".safetensers", ".sft", ".st"),
    "HDF5": (".hdf", ".hd5", ".he5", ".h5py"),
    "a pickle": (".pkl", ".pickle", ".joblib"),
    "an archive": (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst"),
    "a text file": (".json", ".txt", ".csv", ".yaml", ".pbtxt"),
    "another tool's model": (
        *(".tflite", ".lite", ".msgpack", ".flax", ".ggml", ".engine", ".mlmodel", ".mat"),
        *(".nemo", ".pdparams", ".caffemodel", ".t7", ".distcp"),
    ),
}


def unsupported_format(head: bytes) -> str | None:
    """Finish "the file is ..." from its first bytes, if they are those of such a format."""
    found = (text for pattern, text in _UNSUPPORTED.items() if re.match(pattern, head, re.DOTALL))
    return next(found, None)
