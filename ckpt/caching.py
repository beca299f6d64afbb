"""`cached_property` without a lock, as Python has it from 3.12.

Before that, one lock is shared by all instances of a class. A value that waits for storage would
hold up every other thread, and a child that is forked meanwhile would wait for ever.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property:
        def __init__(self, compute):
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
