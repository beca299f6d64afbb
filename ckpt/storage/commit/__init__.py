"""The one commit: how a checkpoint of any format replaces another. Start at `begin.py`."""
