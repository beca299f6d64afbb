"""How tensors are nested: the `Tree` value, and the walk over a program's own containers."""
