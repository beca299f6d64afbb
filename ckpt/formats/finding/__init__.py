"""What a path means: the way from what a user typed to one checkpoint, or to a run's steps."""
