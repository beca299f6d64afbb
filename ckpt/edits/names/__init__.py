"""Choosing tensors by name, and changing their names. No value is touched."""
