"""Formats that ckpt knows of and cannot read or write, and what to do instead.

They are looked at last, so a plugin for one of them takes its place.
"""

import re

_UNSUPPORTED = {
    rb'\s*\{.*"(weightsManifest|modelTopology)"': "a TensorFlow.js model, which needs a plugin; "
    "install the one in ckpt's examples/tfjs_plugin",
    rb"(node|saved_model_schema_version)\s*[{:]": "a TensorFlow graph as text, which is not "
    "supported; write it with as_text=False",
}

#: What a suffix stands for, and what to do instead. Those of the formats that ckpt only reads are
#: refused as well, and need an entry only for advice of their own.
_UNWRITABLE = {
    r"weights\.json": "Keras's sharded weights, which ckpt cannot write; for one file that Keras "
    "loads, end the name in .weights.h5",
    "bin": "no one format; for a PyTorch state dict pass format='torch' (--format torch)",
    "npy": "a single NumPy array; end the name in .npz",
    "index": "one file of a bundle; drop the suffix to name the bundle's prefix",
    r"pth?\.tar|(py)?torch|pt[le2]": "a PyTorch file; end the name in .pt",
    r"safeten\w*|sft": "safetensors; end the name in .safetensors",
    "hdf|h[de]5|h5py": "HDF5; end the name in .h5",
    "pkl|pickle|joblib": "a pickle, which ckpt cannot write",
    "zip|tar|t?gz|bz2|xz|zst": "an archive, which ckpt cannot write",
    "json|txt|csv|yaml|pbtxt": "a text file, which ckpt cannot write",
    "zarr|lite|ggml|engine|mlmodel|mat|nemo|pdparams|caffemodel|t7|distcp": (
        "another tool's model, which ckpt cannot write; try .safetensors"
    ),
}


def unwritable_suffix(name: str) -> tuple[str, str] | None:
    """The suffix of a name in lower case, and what it stands for, if that is in the table."""
    found = ((re.search(rf"\.({ending})$", name), text) for ending, text in _UNWRITABLE.items())
    return next(((match[0], text) for match, text in found if match), None)


def unsupported_format(head: bytes) -> str | None:
    """Finish "the file is ..." from its first bytes, if they are those of such a format."""
    found = (text for pattern, text in _UNSUPPORTED.items() if re.match(pattern, head, re.DOTALL))
    return next(found, None)
