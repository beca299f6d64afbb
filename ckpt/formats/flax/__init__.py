"""Flax's msgpack files, and the nested source that Orbax and T5X build on."""
