"""A save by all the ranks of a group, each of which writes a shard."""
