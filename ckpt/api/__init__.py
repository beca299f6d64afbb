"""The public verbs, a file for each, and the `Checkpoint` that they give and take."""
