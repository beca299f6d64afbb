"""The published interface for formats, and what makes a `Driver` of it."""
