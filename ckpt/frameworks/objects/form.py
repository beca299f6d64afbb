"""`Form`: all that ckpt needs to know of a kind of object that is no tensor or plain container."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ckpt.core.source import TensorInfo
from ckpt.core.tree.containers import Route

#: The type that is noted for anything with `state_dict` and `load_state_dict`.
OBJECT = "object"


class Form(ABC):
    """An object is saved as its content: tensors, plain values and containers, or more objects."""

    #: Whether the content is restored as it was saved, whatever it holds now. If not, it must fit.
    takes_saved = True

    def name(self, value: Any) -> str | None:
        """The type to note, as `family` or `family:detail`."""
        return None

    @abstractmethod
    def content(self, value: Any) -> Any: ...

    @abstractmethod
    def rebuilt(self, value: Any, content: Any) -> Any:
        """A new object like `value` with this content."""

    def is_mutable(self, value: Any) -> bool:
        """Whether a restore uses `update`, and not `rebuilt`."""
        return False

    def update(self, value: Any, content: Any) -> None:
        raise NotImplementedError

    def with_room(self, value: Any, content: Any, saved: Iterable[tuple[Route, TensorInfo]]) -> Any:
        """The content, with tensors added where the object knows how the saved ones should lie."""
        return content


@dataclass(frozen=True)
class Conversion(Form):
    """A value that can be made again from its content alone."""

    type_name: str | None
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]

    def name(self, value: Any) -> str | None:
        return self.type_name

    def content(self, value: Any) -> Any:
        return self.to_state(value)

    def rebuilt(self, value: Any, content: Any) -> Any:
        return self.from_state(content)


class Stateful(Form):
    """An object that gives and takes its own state. In place of a new one, its state serves."""

    def name(self, value: Any) -> str:
        return OBJECT

    def content(self, value: Any) -> Any:
        return value.state_dict()

    def rebuilt(self, value: Any, content: Any) -> Any:
        return content

    def is_mutable(self, value: Any) -> bool:
        return True

    def update(self, value: Any, content: Any) -> None:
        value.load_state_dict(content)


@dataclass(frozen=True)
class Accessed(Stateful):
    """The same for a class whose two methods have other names."""

    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], object]

    def content(self, value: Any) -> Any:
        return self.get_state(value)

    def update(self, value: Any, content: Any) -> None:
        self.set_state(value, content)
