"""The one road for every write: its checks, its queue, and the writers, be they one or many."""
