"""Edits that make new tensors out of old ones: cut, joined, reshaped, gathered or replaced."""
