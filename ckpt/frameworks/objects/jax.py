"""The forms for JAX's pytree nodes and typed random keys, and for Flax's NNX objects."""

from __future__ import annotations

import sys
from typing import Any

from ckpt.core.limits import MAX_NESTING
from ckpt.core.tree.containers import children, is_mutable, with_children
from ckpt.core.tree.role import KnownRoles, Role
from ckpt.frameworks.jax import JaxAdapter, with_weak_type
from ckpt.frameworks.objects.form import Conversion, Form, Stateful

KEY = "jax.key"
#: The type of a weakly typed array. ckpt 0.2 goes by the part before the colon.
WEAK = "jax:weak"


class _Node(Form):
    """A pytree node, saved as its children by key. Static fields come from the target."""

    takes_saved = False

    def roles(self, value: Any) -> KnownRoles:
        """A train state goes by its fields."""
        if not (hasattr(value, "params") and hasattr(value, "opt_state")):
            return None
        roles = {"opt_state": Role.OPTIMIZER_STATE, "batch_stats": Role.BUFFER}
        has_collections = "params" in dict(children(value.params) or ())
        return roles if has_collections else roles | {"params": Role.WEIGHT}

    def content(self, value: Any) -> dict[Any, Any]:
        pairs, _ = _one_level(value)
        content = {_name_of(path[0]): child for path, child in pairs}
        if len(content) < len(pairs):
            raise TypeError(f"two children of a {type(value).__name__} have the same key")
        return content

    def rebuilt(self, value: Any, content: dict[Any, Any]) -> Any:
        return _one_level(value)[1].unflatten(content.values())

    def is_mutable(self, value: Any) -> bool:
        """A node is mutable if it is a mapping or mutable dataclass with its pytree's keys."""
        own = {name for name, _ in children(value) or ()}
        return is_mutable(value) and own.issuperset(self.content(value))

    def update(self, value: Any, content: dict[Any, Any]) -> None:
        with_children(value, content, in_place=True)


class _Variable(_Node):
    """An NNX variable, which modules share, so a restore must keep the object."""

    is_shared = True

    def roles(self, value: Any) -> KnownRoles:
        nnx = sys.modules["flax.nnx"]
        if isinstance(value, nnx.OptState):
            return Role.OPTIMIZER_STATE
        return Role.WEIGHT if isinstance(value, nnx.Param) else Role.BUFFER

    def is_mutable(self, value: Any) -> bool:
        return True

    def update(self, value: Any, content: dict[Any, Any]) -> None:
        """Of a variable's places only one is read, and the others must not undo that."""
        if any(child is not self._before[name] for name, child in content.items()):
            value.update_from_state(self.rebuilt(value, content))

    def with_room(self, value: Any, content: Any, saved: object) -> Any:
        """Each place has a dict of its own, so that a change to it shows."""
        self._before = content
        return dict(content)


class _Key(Form):
    takes_saved = False

    def name(self, value: Any) -> str:
        import jax

        return f"{KEY}:{jax.random.key_impl(_a_key_like(value))}"

    def content(self, value: Any) -> Any:
        import jax

        if not isinstance(value, jax.ShapeDtypeStruct):
            return jax.random.key_data(value)
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(value.shape, value.dtype))
        return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=value.sharding)

    def rebuilt(self, value: Any, content: Any) -> Any:
        import jax

        return jax.random.wrap_key_data(content, impl=jax.random.key_impl(_a_key_like(value)))


class _Graph(Stateful):
    """An NNX module, optimizer or set of random streams, which a restore updates in place."""

    takes_saved = False

    def name(self, value: Any) -> str:
        return "nnx"

    def roles(self, value: Any) -> KnownRoles:
        is_average = isinstance(value, getattr(sys.modules["flax.nnx"], "EMA", ()))
        return Role.MOVING_AVERAGE if is_average else None

    def content(self, value: Any) -> Any:
        return sys.modules["flax.nnx"].state(value)

    def rebuilt(self, value: Any, content: Any) -> Any:
        nnx = sys.modules["flax.nnx"]
        return nnx.merge(nnx.graphdef(value), content)

    def update(self, value: Any, content: Any) -> None:
        sys.modules["flax.nnx"].update(value, content)


def jax_form(value: Any) -> Form | None:
    if not (jax := sys.modules.get("jax")):
        return None
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return _Key() if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else None
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(value, nnx.Pytree if hasattr(nnx, "Pytree") else nnx.Object):  # renamed
        return _Graph()
    if isinstance(value, dict | list | tuple) or jax.tree_util.all_leaves([value]):
        return None
    return _Variable() if nnx and isinstance(value, nnx.Variable) else _Node()


def is_optax_state(value: tuple[Any, ...]) -> bool:
    """Whether a tuple is the state of an optimizer. An `EmaState` by itself averages weights."""
    return "optax" in sys.modules and type(value).__name__ != "EmaState" and _is_chain(value)


def _is_chain(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind is tuple and value and depth < MAX_NESTING:
        return all(_is_chain(item, depth + 1) for item in value)
    return kind.__module__.startswith("optax.") and kind.__name__.endswith("State")


def weak_from(array: Any) -> Any:
    return with_weak_type(JaxAdapter().native(array), _may_be_weak(array))


def weak_type_form(leaf: Any, saved_types: tuple[str, ...]) -> Form | None:
    """A leaf may turn weak or strong in training, so a step's note counts before the leaf's own."""
    if saved_types not in ((WEAK,), (JaxAdapter.name,)) or not JaxAdapter().accepts(type(leaf)):
        return None
    is_weak = saved_types == (WEAK,) and _may_be_weak(leaf)
    if leaf.weak_type == is_weak:
        return None
    return Conversion(None, lambda same: same, lambda array: with_weak_type(array, is_weak))


def _may_be_weak(array: Any) -> bool:
    """No Python number has a narrow type, so an array that was cast to one is weak no more."""
    return bool(array.dtype.itemsize >= 4)


def key_from(data: Any, impl: str) -> Any:
    import jax

    return jax.random.wrap_key_data(data, impl=impl)


def _a_key_like(value: Any) -> Any:
    """`key_impl` takes a key, and no description of one."""
    import jax

    is_abstract = isinstance(value, jax.ShapeDtypeStruct)
    return jax.numpy.zeros((), value.dtype) if is_abstract else value


def _one_level(node: Any) -> Any:
    """The children with their paths, and the definition that joins them again."""
    import jax

    return jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda each: each is not node)


def _name_of(key: Any) -> Any:
    import jax

    if isinstance(key, jax.tree_util.DictKey | jax.tree_util.FlattenedIndexKey):
        return key.key
    if isinstance(key, jax.tree_util.GetAttrKey):
        return key.name
    return key.idx if isinstance(key, jax.tree_util.SequenceKey) else str(key)
