"""Fitting PyTorch's modules and optimizers to a checkpoint, as they would load it themselves."""
