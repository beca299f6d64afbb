"""SFTP, and the connection under it."""
