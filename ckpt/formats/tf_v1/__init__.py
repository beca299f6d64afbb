"""TensorFlow's first checkpoint format, which ckpt only reads."""
