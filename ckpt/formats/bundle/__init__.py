"""TensorFlow's tensor bundle: an index, and shards of raw values."""
