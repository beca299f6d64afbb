"""Writing a model that is many files, so that its folder never loads as a mixture or a part.

A few of the files are manifests: without them, nothing loads. They appear last and go first.

A model that replaces another is first written whole to a hidden subfolder. Then the old files are
deleted, and the new ones are linked or copied into place. So one of the two always exists whole.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ckpt.errors import Error
from ckpt.fs.location import Location
from ckpt.fs.markers import hold_name
from ckpt.fs.operations.trees import delete_tree, files_below
from ckpt.fs.temp_names import draft_folder_name, is_draft_folder
from ckpt.storage.commit.by_rename import inherit_permissions, try_to_link
from ckpt.storage.commit.single_file import taken
from ckpt.storage.commit.temp_files import sweep
from ckpt.storage.options import SaveOptions


@contextmanager
def new_folder(
    folder: Location,
    replaced: Callable[[], Collection[str]],
    manifests: Sequence[str],
    options: SaveOptions,
) -> Iterator[Location]:
    """Gives the folder to write the model in, with its `manifests` last and in their order.

    `replaced` lists the files in `folder` that must go. All others are left alone.
    """
    with held_folder(folder, options):
        if not (old := replaced()):
            with _undone_on_failure(lambda: _delete_unfinished(folder, replaced(), manifests)):
                yield folder
        elif not options.overwrite:
            raise taken(folder / min(old))
        else:
            with new_draft(folder) as draft:
                yield draft
            swap(draft, folder, old, manifests, options.durable)


@contextmanager
def held_folder(folder: Location, options: SaveOptions) -> Iterator[None]:
    """Make the folder, keep other writers out, and tidy up after a write that succeeds."""
    is_new = not folder.exists()
    folder.make_dirs(durable=options.durable)
    with ExitStack() as held:
        if is_new:
            held.callback(delete_if_empty, folder)
        hold_name(folder / "model", held)
        yield
        with suppress(Error):  # the next write tries again
            sweep(folder, listing := folder.children())
            # A dead writer's draft may be the only copy of its model.
            for name in filter(is_draft_folder, listing if options.overwrite else ()):
                delete_tree(folder / name)


@contextmanager
def new_draft(folder: Location) -> Iterator[Location]:
    draft = folder / draft_folder_name()
    with _undone_on_failure(lambda: delete_tree(draft)):
        yield draft


def swap(
    draft: Location, folder: Location, old: Collection[str], manifests: Sequence[str], durable: bool
) -> None:
    """Put a draft's files in place of the `old` ones, and delete the draft."""
    try:
        _swap(draft, folder, old, manifests, durable)
    except Error as error:
        raise type(error)(f"{error}. The new model is whole in {draft}") from error
    with suppress(Error):  # the next write tries again
        delete_tree(draft)


@contextmanager
def _undone_on_failure(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(Error):
            undo()
        raise


def _delete_unfinished(folder: Location, names: Collection[str], manifests: Sequence[str]) -> None:
    if not any(name in names for name in manifests):
        for name in names:
            (folder / name).delete(missing_ok=True)


def delete_if_empty(folder: Location) -> None:
    with suppress(Error):
        if not files_below(folder):
            delete_tree(folder)


def _swap(
    draft: Location, folder: Location, old: Collection[str], manifests: Sequence[str], durable: bool
) -> None:
    def sync(names: Collection[str]) -> None:
        for parent in {(folder / name).parent for name in names} if durable else ():
            parent.sync()

    new, live = files_below(draft), [name for name in manifests if name in old]
    for name in new:  # a private model stays private
        if like := name if name in old else next(iter(live), None):
            inherit_permissions(folder / like, draft / name)
    for name in reversed(live):
        (folder / name).delete(missing_ok=True)
        sync([name])
    for name in set(old).difference(live):
        (folder / name).delete(missing_ok=True)
    sync(old)
    others = [name for name in new if name not in manifests]
    for group in [others, *([name] for name in manifests if name in new)]:
        for name in group:
            file, target = draft / name, folder / name
            target.parent.make_dirs(durable=durable)
            if not try_to_link(file, target):
                copy_in(file, target, durable)
                inherit_permissions(file, target)
        sync(group)


def copy_in(file: Location, target: Location, durable: bool) -> None:
    file.copy(target)
    if durable:
        target.sync()
