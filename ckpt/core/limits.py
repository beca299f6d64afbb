"""Limits far above real use, so that an absurd file is refused before it costs time or memory."""

MAX_RANK = 32  # NumPy 1's own limit
MAX_CUT_AXES = 8  # TensorFlow joins slices up to rank 8; checking a cover costs 2 ** axes a slice
MAX_TENSOR_BYTES = 1 << 62
MAX_KEY_BYTES = 1 << 20
MAX_SLICES = 1 << 20  # of one tensor
MAX_SHARDS = 99_999  # five digits in a file name
MAX_NESTING = 100
MAX_HEADER_BYTES = 256 << 20  # one block of an index, or a JSON header
