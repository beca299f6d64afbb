"""A save that takes over the shards of an earlier bundle, and writes only what they lack."""
