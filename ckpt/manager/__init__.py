"""The checkpoints of a training run: numbered steps, retention and staging."""
