"""Computing on tensors: the engine, and the arithmetic that it runs on each block."""
