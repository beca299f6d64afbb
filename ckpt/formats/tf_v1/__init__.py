"""TensorFlow's first checkpoint format, which ckpt only reads."""

import re

#: One file of a V1 set, or a pattern for them all.
V1_SHARD = re.compile(r"(.*)-(\d{5}|\?{5}|\*)-of-(\d{5}|\?{5}|\*)", re.DOTALL)
