"""One bundle from many writers, each of which writes a part."""
