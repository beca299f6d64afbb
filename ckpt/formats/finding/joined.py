"""`Joined`: several parts of a folder as one source, and the way back to each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ckpt.core.composite import Composite, Home
from ckpt.core.source import Source, SourceInfo
from ckpt.core.tree.nodes import Branch, Name, Node
from ckpt.core.tree.optimizers import map_optimizers
from ckpt.core.tree.value import Tree
from ckpt.edits.names.rekey import rekeyed
from ckpt.edits.view import View
from ckpt.errors import DataLossError, Error
from ckpt.formats.finding.parts import Kind, Part, Parts


class Choice(NamedTuple):
    """The parts to open beside the model. Their keys begin with their names."""

    kinds: Kind = Kind.NONE
    #: Whether the model's keys begin with its name too.
    named: bool = False
    #: The top of a state that is to be filled. If all these are parts, just those are opened.
    names: frozenset[object] = frozenset()


MODEL, EVERY_PART = Choice(), Choice(Kind.ALL, named=True)


class Joined(Composite):
    def __init__(
        self, parts: Parts, sources: Mapping[Part, Source], named: bool, faults: list[Error]
    ) -> None:
        """`faults` tell of the parts that could not be opened."""
        self.parts, self.sources, self.named, self.unopened = parts, sources, named, faults
        #: The part whose keys are as it stores them, if any.
        self.bare = None if named else parts.model
        model = sources.get(self.bare) if self.bare else None
        first = model or next(iter(sources.values()))
        homes, metadata = dict[str, Home](), dict[str, str]()
        for part, source in sources.items():
            start = self.start_of(part)
            homes |= {start + key: (source, key) for key in source.infos()}
            metadata |= {start + name: text for name, text in source.about.metadata.items()}
        found = [fault for source in sources.values() for fault in source.about.faults]
        about = SourceInfo(
            model.name if model else str(parts.folder),
            first.about.format,
            metadata,
            self._tree(),
            all(source.about.checksummed for source in sources.values()),
            faults=[*faults, *found],
        )
        super().__init__(about, list(sources.values()), homes)
        self._unpaired = about.tree
        if len(sources) > 1 and parts.model and parts.model in sources:
            with suppress(Error):  # a part that cannot be read says so when it is asked for
                self.about = replace(about, tree=self._with_weights(parts.model))

    def start_of(self, part: Part) -> str:
        return "" if part == self.bare else f"{part.name}/"

    def split(self, view: Source) -> dict[Part | None, Source]:
        """An edit of this source as the parts that it has. None has the keys that fit no part."""
        owners = {part.name: part for part in self.sources if part != self.bare}

        def owner_of(key: str) -> tuple[Part | None, str]:
            name, slash, rest = key.partition("/")
            return (owners[name], rest) if slash and name in owners else (self.bare, key)

        keys: dict[Part | None, dict[str, str]] = defaultdict(dict)
        for key in view.infos():
            part, keys[part][key] = owner_of(key)
        pieces = {}
        notes = [(*owner_of(name), text) for name, text in view.about.metadata.items()]
        for part, names in keys.items():
            metadata = {name: text for owner, name, text in notes if owner in (part, None)}
            piece = view if list(keys) == [self.bare] else rekeyed(view, names)
            about = replace(piece.about, metadata=metadata)
            if part and self.sources[part].about.tree == Tree():
                about = replace(about, tree=Tree())
            elif part and part != self.bare:
                tree = self._alone(part, view.about.tree.below(part.name, view.name) or Tree())
                about = replace(about, tree=tree.relabel(names, view.name))
            pieces[part] = View(piece, about)
        return dict(pieces)

    def _tree(self) -> Tree:
        if list(self.sources) == [self.bare]:
            return next(iter(self.sources.values())).about.tree
        children: dict[Name, Node] = {}
        for part, source in self.sources.items():
            keys = {key: self.start_of(part) + key for key in source.infos()}
            tree = Tree().listing(keys)
            with suppress(DataLossError):  # as in one file, the tensors still load
                tree = source.about.tree.listing(keys).relabel({}, source.name)
            root = tree.relabel(keys, source.name).root(source.name)
            assert root is not None
            children |= root.children if part == self.bare else {part.name: root}
        return Tree(Branch("dict", children))

    def _with_weights(self, model: Part) -> Tree:
        """The tree, in which an optimizer that is a part of its own knows the model's weights."""
        from ckpt.formats.torch.parameter_names import ParameterNames

        names, root = ParameterNames(), self.about.tree.root(self.name)
        assert root is not None
        root = names.noted(root, self)
        names.finish([self.start_of(model) + key for key in self.sources[model].infos()])
        return Tree(root)

    def _alone(self, part: Part, tree: Tree) -> Tree:
        """A part's tree without what `_with_weights` added: those keys depend on what is opened."""
        trees = {each.below(part.name, self.name) for each in (self.about.tree, self._unpaired)}
        if len(trees) == 1 or (root := tree.root(self.name)) is None:
            return tree
        return Tree(map_optimizers(root, lambda optimizer, _: replace(optimizer, weights=())))


def in_each_part(source: Source, edit: Callable[[Source], Source]) -> Source:
    if not isinstance(source, Joined):
        return edit(source)
    sources = {part: edit(each) for part, each in source.sources.items()}
    return Joined(source.parts, sources, source.named, source.unopened)


def joined_under(source: Source) -> Joined | None:
    """The folder's parts that a view begins with, and that any other tensors were laid over."""
    while source.inputs and not isinstance(source, Joined):
        source = source.inputs[0]
    return source if isinstance(source, Joined) else None
