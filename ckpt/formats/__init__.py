"""The registry of formats, what a path means, and a folder for each format."""
