"""Keras 3's containers of HDF5 files, and the export of Keras 2 checkpoints to it."""
