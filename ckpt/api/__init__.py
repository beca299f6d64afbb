"""The public functions, a file for each, and the one door for writes."""
