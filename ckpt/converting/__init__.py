"""What `convert` works out before it writes: which tensors it takes, and under which names."""
