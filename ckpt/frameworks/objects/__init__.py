"""How each kind of object that is no tensor is taken apart for a save, and put together again."""
