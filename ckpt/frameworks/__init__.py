"""The adapters that describe, read and fill each framework's tensors."""
