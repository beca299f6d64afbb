"""Resource variables, and the kernels of their ops."""
