"""The one classifier of folders, for opening a checkpoint, listing steps and guarding a write.

A folder means the first of these that it has:

1. a format's claim, such as Orbax's to a folder with its metadata
2. a state file, which names the latest checkpoint
3. the parts of a model, as Hugging Face's libraries lay them out
4. checkpoints that lie directly in it
5. subfolders that lead to checkpoints

A step whose save has not finished is none of these. A folder whose edit was killed after its
commit means what it will once that edit is finished.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import closing, suppress

from ckpt.caching import cached_property
from ckpt.core.keys import natural_order
from ckpt.errors import (
    DataLossError,
    FailedPreconditionError,
    PathNotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from ckpt.formats import registry
from ckpt.formats.bundle.file_names import prefix_of
from ckpt.formats.common.probe import FolderProbe, Probe, is_file
from ckpt.formats.driver import Driver, FolderClaim
from ckpt.formats.finding import folders, naming
from ckpt.formats.finding.identify import Redirect, identify
from ckpt.formats.finding.parts import Parts, parts_in
from ckpt.formats.finding.pending import marked_steps, unrecorded
from ckpt.formats.finding.rank_parts import cut_sets
from ckpt.formats.tf_v1 import V1_SHARD
from ckpt.formats.torch import PICKLE, is_agent
from ckpt.fs.location import Location
from ckpt.fs.temp_names import is_draft_folder, marker_of
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow.state_file import STATE_FILE, State, read_state

_NEVER_A_CHECKPOINT = re.compile(
    r"\.(txt|md|json|py|pb|pbtxt|meta|csv|ya?ml|log|distcp|metrics|pending)$|tfevents"
)
_MOST_FILES_EXAMINED = 200
#: The limit for each level below the first, since a folder of logs or data may have thousands.
_MOST_FOLDERS_ENTERED = 8
#: This depth reaches Lightning's `lightning_logs/version_0/checkpoints`.
_DEEPEST = 3


def classify(
    folder: Location, listing: Iterable[str] | None = None, wanted: Driver | None = None
) -> Meaning:
    """What a folder holds. The `wanted` format is asked first, and the plugins last."""
    probe = FolderProbe(folder, listing)
    if any(map(is_draft_folder, probe.names)):
        from ckpt.storage.commit.swap import unfinished_swap

        if swap := unfinished_swap(folder, probe.names):
            probe = FolderProbe(swap.outcome())
    for driver in filter(None, [wanted, *registry.built_in()]):
        if claim := driver.claim(probe):
            return Meaning(probe, driver, claim)
    plugins = [] if folders.is_built_in(probe.names) else registry.plugins()
    claims = {driver: claim for driver in plugins if (claim := driver.claim(probe))}
    plugin = registry.only(list(claims), probe)
    return Meaning(probe, plugin, claims[plugin] if plugin else None)


class Meaning:
    """What one folder holds. Whatever costs a request is found on first use, and only once."""

    def __init__(
        self, probe: FolderProbe, claimant: Driver | None = None, claim: FolderClaim | None = None
    ) -> None:
        self.folder, self.listing = probe.location, probe.names
        self.claimant, self.claim = claimant, claim
        #: The newest steps, which `subfolders` has left out as their saves have not finished.
        self.unfinished: list[str] = []
        #: The subfolders that `below` has looked into.
        self.seen: dict[str, Meaning | None] = {}
        self._probe = probe

    @cached_property
    def names(self) -> list[str]:
        """The listing, less hidden files and the files of steps that a manager has not recorded.

        The files of ranks that say how they join have one name, with * for the rank.
        """
        marked = marked_steps(self.listing)
        absent = unrecorded(self.folder, marked, self.state if marked else None)
        shown = folders.visible(self.listing)
        if sets := self._rank_sets:
            ranks = {name for files in sets.values() for name in files}
            shown = [*sets, *(name for name in shown if name not in ranks)]
        return [name for name in shown if not absent or (prefix_of(name) or name) not in absent]

    @cached_property
    def state(self) -> State | None:
        """What the state file says, if there is one that can be read."""
        with suppress(DataLossError, FailedPreconditionError, PathNotFoundError):
            return read_state(self.folder / STATE_FILE) if STATE_FILE in self.listing else None
        return None

    def state_file(self) -> Location | None:
        """The state file, told by its content: a checkpoint may have the same name."""
        for name in STATE_FILE, f"{STATE_FILE}.txt":
            if name in self.listing and is_file(self.folder / name):
                with closing(VersionedFile(self.folder / name)) as file:
                    if identify(Probe(file)) is Redirect.STATE_FILE:
                        return file.location
        return None

    @cached_property
    def parts(self) -> Parts | None:
        return parts_in(self._probe)

    @cached_property
    def files(self) -> list[str]:
        """The names that open the checkpoints lying directly in the folder, in natural order.

        What a trainer saves beside its model is left out.
        """
        names = {name for name in self.names if not naming.is_training_state(name)}
        found = {*folders.named_in(names), *names.intersection(self._rank_sets)}
        # A step that the state file names and that has lost its index is damaged, and not absent.
        if (unindexed := set(filter(None, map(prefix_of, names))) - found) and self.state:
            found |= unindexed - unrecorded(self.folder, unindexed, self.state)
        # Some files have no suffix of their own, so the likely ones are looked into.
        unknown = [
            name
            for name in names
            if not (prefix_of(name) or registry.by_suffix(name) or _NEVER_A_CHECKPOINT.search(name))
            and not folders.is_listed_shard(name, names)
        ]
        likely = [
            name
            for name in unknown
            if not found or "ckpt" in name or f"{name}.meta" in names or name in naming.MODEL_FILES
        ]
        for name in sorted(likely, key=natural_order)[-_MOST_FILES_EXAMINED:]:
            if _is_checkpoint(self.folder / name):
                shard = V1_SHARD.fullmatch(name)
                found.add(shard[1] if shard else name)
        zips = sorted((name for name in unknown if name.endswith(".zip")), key=natural_order)
        found.update(n for n in zips[-_MOST_FILES_EXAMINED:] if _is_agent(self.folder / n))
        return sorted(found, key=natural_order)

    @cached_property
    def subfolders(self) -> list[str]:
        """The subfolders that may be meant, in natural order: not the logs beside a run's steps.

        A step counts even if it is empty or damaged, so that it is reported and not passed over.
        """
        found: set[str] = set()
        is_alone = len(self._folders) == 1
        numbered = (name for name in self._folders if not naming.VERSION.fullmatch(name))
        for run in naming.runs_of(numbered).values():
            steps = [name for _, name in run]
            while steps and self.is_committed(steps[-1]) is False:
                self.unfinished.append(steps.pop())
            if any(is_alone or self.leads_on(name) for name in steps[::-1][:3]):
                found.update(steps)
        others = [n for n in self._folders if n not in found and n not in self.unfinished]
        found.update(n for n in others[-_MOST_FILES_EXAMINED:] if is_alone or self.leads_on(n))
        return [name for name in self._folders if name in found]

    def contents(self) -> list[str]:
        """The names under which the folder has checkpoints, sound or not."""
        if self.claim:
            return list(filter(None, [self.claim.latest or self.claim.manifest])) or self.names
        return self.files or list(filter(self.leads_on, self.subfolders))

    def is_committed(self, subfolder: str) -> bool | None:
        """Whether the save of a step has finished. None if its format leaves no sign of that."""
        if (step := self.below(subfolder)) is None:
            return None
        if step.claim:
            return step.claim.committed
        is_begun = any(is_draft_folder(name) or marker_of(name) for name in step.listing)
        return False if is_begun and not step.names else None  # only ckpt's temporary files

    def below(self, subfolder: str) -> Meaning | None:
        """A subfolder's meaning. None if it was deleted meanwhile, or is like `lost+found`."""
        if subfolder not in self.seen:
            self.seen[subfolder] = None
            with suppress(PathNotFoundError, PermissionDeniedError):
                self.seen[subfolder] = classify(self.folder / subfolder)
        return self.seen[subfolder]

    def leads_on(self, subfolder: str, depth: int = _DEEPEST) -> bool:
        inner = self.below(subfolder)
        return inner is not None and inner.leads_to_checkpoint(depth)

    def leads_to_checkpoint(self, depth: int = _DEEPEST) -> bool:
        """Whether a checkpoint, sound or not, lies here or a little further down."""
        if self.claim or STATE_FILE in self.listing or folders.named_in(self.names) or self.files:
            return True
        below = self._folders[-_MOST_FOLDERS_ENTERED:] if depth > 1 else []
        return any(self.leads_on(name, depth - 1) for name in below)

    @cached_property
    def _rank_sets(self) -> dict[str, list[str]]:
        return cut_sets(self._probe, folders.visible(self.listing))

    @cached_property
    def _folders(self) -> list[str]:
        return sorted(folders.visible(self._probe.subfolders), key=natural_order)


def _is_agent(file: Location) -> bool:
    """Whether a zip is one of stable-baselines3. Any other may hold anything."""
    with suppress(DataLossError, PathNotFoundError):
        if is_file(file):
            with closing(VersionedFile(file)) as opened:
                return is_agent(Probe(opened).zip_names)
    return False


def _is_checkpoint(file: Location) -> bool:
    stat = file.find()
    if stat is None or stat.is_dir:
        return False
    with suppress(DataLossError, UnimplementedError):
        if stat.size:  # or it may be a pipe, which would block
            with closing(VersionedFile(file)) as opened:
                if (found := identify(Probe(opened))) is not PICKLE:  # which may hold anything
                    return isinstance(found, Driver) and not found.export_suffixes
    # A damaged newest step must be reported, not passed over for an older one.
    return file.name in naming.MODEL_FILES or bool(re.search(r"ckpt(-\d+)*(-of-\d+)?$", file.name))
