"""HDF5: plain files, Keras 2's `.h5` and Keras 3's `.weights.h5`."""
