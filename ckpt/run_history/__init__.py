"""Looking at all the steps of a training run together."""
