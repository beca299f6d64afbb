"""Names that fit no tensor. That can be meant, but not if they nearly fit one."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from ckpt.core.geometry import Shape
from ckpt.core.keys import readable_name, some
from ckpt.core.selection import Patterns, listed
from ckpt.core.source import Source, TensorInfo
from ckpt.edits.names.real_names import real_names, selector_of
from ckpt.errors import KeyNotFoundError

#: The escapes and the sets of a glob or a regex, whose letters spell no word.
_NOT_LITERAL = re.compile(r"\\\w|\[.*?\]")
_MOST_OF_A_KIND, _MOST_COMPARED = 32, 1000


def refuse_missed_excludes(source: Source, exclude: Patterns, kept: Collection[str]) -> None:
    """Raise if a pattern matches nothing, though a kept name has all its words, or nearly."""
    if not (patterns := listed(exclude)):
        return
    selector, index = selector_of(source), None
    for pattern in patterns:
        if callable(pattern) or selector.matches(pattern):
            continue
        text = pattern if isinstance(pattern, str) else pattern.pattern
        if index is None:
            real = (name for key, name in real_names(source).items() if key in kept)
            index = _WordIndex([*map(readable_name, kept), *real])
        if near := index.with_words(_words(_NOT_LITERAL.sub(" ", text))):
            raise KeyNotFoundError(
                f"{source.name}: exclude= (--exclude) {text!r} matches no tensor, so "
                f"{some(near, 3)} would stay; mend the pattern, or drop it. A glob must match the "
                "whole name"
            )


def lookalikes(
    added: Mapping[str, TensorInfo], others: Mapping[str, TensorInfo]
) -> Iterator[tuple[str, str]]:
    """Pairs whose words differ only by a prefix, or that have one shape and similar names."""
    from difflib import get_close_matches

    whole = {_words(key): key for key in others if added}
    endings = {ending: key for words, key in whole.items() for ending in _endings(words)}
    # difflib is slow, so it sees only a few of the names that differ in nothing but numbers.
    alike: dict[Shape, dict[str, str]] = defaultdict(dict)
    for key in _samples(others) if added else ():
        if len(names := alike[others[key].shape]) < _MOST_COMPARED:
            names[readable_name(key)] = key
    samples = set(_samples(added))
    for key, info in added.items():
        found = [endings.get(_words(key)), *map(whole.get, _endings(_words(key)))]
        yield from ((key, other) for other in found if other)
        names = alike[info.shape] if key in samples else {}
        yield from ((key, names[name]) for name in get_close_matches(readable_name(key), names))


def _samples(infos: Mapping[str, TensorInfo]) -> Iterator[str]:
    seen = Counter[object]()
    for key, info in infos.items():
        seen[kind := (re.sub(r"\d+", "", key), info.shape)] += 1
        if seen[kind] <= _MOST_OF_A_KIND:
            yield key


def _endings(words: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [words[at:] for at in range(len(words))]


class _WordIndex:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(dict.fromkeys(names))
        #: For each word, the numbers of the names that have it.
        self._holders: dict[str, set[int]] = defaultdict(set)
        for number, name in enumerate(self._names):
            for word in _words(name):
                self._holders[word].add(number)
        self._spelled = [word for word in self._holders if not word.isdigit()]
        self._near: dict[str, set[int]] = {}

    def with_words(self, wanted: Collection[str]) -> list[str]:
        """The names that have each of the words, or one like it."""
        if not wanted:
            return []
        rarest, *others = sorted(map(self._holding, wanted), key=len)
        return [self._names[number] for number in sorted(rarest.intersection(*others))]

    def _holding(self, word: str) -> set[int]:
        from difflib import get_close_matches

        if word.isdigit():
            return self._holders.get(word, set())
        if word not in self._near:
            near = get_close_matches(word, self._spelled, len(self._spelled) or 1, cutoff=0.75)
            near += [each for each in self._spelled if len(word) > 3 and each.startswith(word)]
            self._near[word] = set().union(*map(self._holders.__getitem__, near))
        return self._near[word]


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+|\d+", readable_name(name).lower()))
