"""Everyday jobs, each beside the fastest other way to do it."""
