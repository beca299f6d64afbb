"""The one reader of stored tensors. A format lists `extents.py`; `extent_reader.py` reads."""
