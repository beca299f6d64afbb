"""Orbax's folders: trees of zarr arrays, in plain files or in an OCDBT database."""
