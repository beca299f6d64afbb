"""Models that are folders: what lies beside their weights, and what that asks of the weights."""
