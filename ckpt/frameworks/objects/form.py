"""`Form`: how to save and restore one kind of object that is no tensor or plain container."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ckpt.core.source import TensorInfo
from ckpt.core.tree.containers import Route
from ckpt.core.tree.role import KnownRoles

#: The type that is noted for anything with `state_dict` and `load_state_dict`.
OBJECT = "object"


class Form(ABC):
    """The handler for one kind of Python object, such as a path, an enum or an optimizer.

    It takes such an object apart into its content, which is what a checkpoint stores: tensors,
    plain values, containers or more objects. On a restore it puts the content back.
    """

    #: Whether the content is restored as it was saved, whatever it holds now. If not, it must fit.
    takes_saved = True
    #: Whether one object at several places of a state ties them, as one PyTorch tensor does.
    is_shared = False
    #: The adapter's name for tensors in the content whose framework a checkpoint does not note.
    framework: str | None = None

    def name(self, value: Any) -> str | None:
        """The type to note, as `family` or `family:detail`."""
        return None

    def roles(self, value: Any) -> KnownRoles:
        return None

    @abstractmethod
    def content(self, value: Any) -> Any: ...

    def local_content(self, value: Any) -> Any:
        """The content for a save by all ranks, if each can then give just its own part."""
        return self.content(value)

    def held(self, value: Any) -> Any:
        """The content for a restore to start from."""
        return self.local_content(value)

    @abstractmethod
    def rebuilt(self, value: Any, content: Any) -> Any:
        """A new object like `value` with this content."""

    def is_mutable(self, value: Any) -> bool:
        """Whether a restore uses `update`, and not `rebuilt`."""
        return False

    def update(self, value: Any, content: Any) -> None:
        raise NotImplementedError

    def with_room(self, value: Any, content: Any, saved: Iterable[tuple[Route, TensorInfo]]) -> Any:
        """The content, with empty tensors added for saved ones that the object lacks so far."""
        return content


@dataclass(frozen=True)
class Conversion(Form):
    """The form of a value that can be made again from its content alone."""

    type_name: str | None
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]
    framework: str | None = None

    def name(self, value: Any) -> str | None:
        return self.type_name

    def content(self, value: Any) -> Any:
        return self.to_state(value)

    def rebuilt(self, value: Any, content: Any) -> Any:
        return self.from_state(content)


class Stateful(Form):
    """The form of an object with `state_dict`. It cannot be built anew, so its state stands in."""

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
    """`Stateful`, for a class whose two methods have other names."""

    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], object]

    def content(self, value: Any) -> Any:
        return self.get_state(value)

    def update(self, value: Any, content: Any) -> None:
        self.set_state(value, content)
