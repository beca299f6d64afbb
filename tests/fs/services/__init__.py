"""Each remote service, as its documents and its clients say that it behaves."""
