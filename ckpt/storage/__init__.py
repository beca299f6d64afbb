"""The one reader of stored bytes and the one commit. Neither knows a format."""
