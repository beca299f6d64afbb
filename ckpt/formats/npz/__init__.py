"""NumPy's npz: a zip of arrays."""
