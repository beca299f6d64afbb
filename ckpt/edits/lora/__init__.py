"""Merging a PEFT adapter into its base."""
