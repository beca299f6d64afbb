"""The processes of a PyTorch or JAX job as a `Group`."""
