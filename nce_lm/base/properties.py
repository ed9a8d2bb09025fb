"""A `cached_property` that is safe under fork."""

import functools
from typing import Any, TypeVar

Value = TypeVar("Value")


class cached_property(functools.cached_property[Value]):  # noqa: TID251
    """This is `functools.cached_property` without its lock.

    In Python 3.11, all instances share one lock, and a child that is forked while another thread
    holds it waits for ever. Here, threads that race may each compute the value, but all of them get
    the one that was stored first.
    """

    def __get__(self, instance: Any, owner: Any = None) -> Value:  # type: ignore[override]
        if instance is None:
            return self  # type: ignore[return-value]
        value: Value = vars(instance).setdefault(self.attrname, self.func(instance))
        return value
