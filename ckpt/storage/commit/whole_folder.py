"""Writing a model that is many files: holding its folder, and drafting the files to swap in."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ckpt.errors import Error
from ckpt.fs.backends.local import LOCAL
from ckpt.fs.location import Location
from ckpt.fs.markers import hold_name
from ckpt.fs.operations.permissions import OWNER_ONLY, Access, access_to, narrow, set_mode
from ckpt.fs.operations.trees import delete_tree, files_below
from ckpt.fs.temp_names import draft_folder_name, is_draft_folder, shell_name
from ckpt.storage.commit.swap import RECORD, unfinished_swap
from ckpt.storage.commit.temp_files import sweep
from ckpt.storage.options import SaveOptions


@contextmanager
def held_folder(
    folder: Location, options: SaveOptions, limit: Access | None = None
) -> Iterator[None]:
    """Keep other writers out, finish the swap of a dead one, and tidy up after a write.

    A folder that has to be made allows others no more than `limit` does.
    """
    is_new = not folder.exists()
    folder.make_dirs(durable=options.durable)
    with ExitStack() as held:
        if is_new:
            held.callback(delete_if_empty, folder)
            narrow(folder, limit)
        is_alone = hold_name(folder / "model", held)
        if not is_new and (swap := unfinished_swap(folder, folder.children())):
            swap.finish(options.durable)
        yield
        with suppress(Error):  # the next write tries again
            sweep(folder, listing := folder.children())
            if is_alone or options.overwrite:
                _delete_drafts([folder / name for name in filter(is_draft_folder, listing)])


@contextmanager
def appearing_whole(folder: Location, options: SaveOptions) -> Iterator[Location]:
    """Where to write a folder. A new one on a disk is made out of sight, and renamed at the end.

    Other tools, such as Orbax's manager, take a step's folder for finished as soon as it exists.
    """
    with ExitStack() as held:
        if folder.fs is LOCAL and not folder.exists():
            folder.parent.make_dirs(durable=options.durable)
            hold_name(folder, held)
        if folder.fs is not LOCAL or folder.exists():
            yield folder
            return
        if (shell := folder.parent / shell_name(folder.name)).exists():  # a dead writer's
            delete_tree(shell)
        try:
            yield shell / folder.name
            (shell / folder.name).rename(folder)
            if options.durable:
                folder.parent.sync()
        finally:
            with suppress(Error):
                delete_tree(shell)


def finish_killed_write(folder: Location, options: SaveOptions) -> None:
    """Call it before opening what is to be edited: a store may give the files new versions."""
    for place in folder.parent, folder:  # it may be a component of the folder that was written
        listing = []
        with suppress(Error):  # the write itself reports what matters
            listing = place.children()
        if unfinished_swap(place, listing):
            with held_folder(place, options):
                pass


@contextmanager
def new_draft(folder: Location) -> Iterator[Location]:
    """A hidden subfolder, which is private while it is being filled. A failure deletes it."""
    draft = folder / draft_folder_name()
    try:
        draft.make_dirs()
        usual = access_to(draft)
        set_mode(draft, OWNER_ONLY)
        yield draft
        if usual:
            set_mode(draft, usual.mode)
    except BaseException:
        with suppress(Error):
            (draft / RECORD).delete(missing_ok=True)  # first, as it vouches for the other files
            delete_tree(draft)
        raise


def delete_if_empty(folder: Location) -> None:
    with suppress(Error):
        if not files_below(folder):
            delete_tree(folder)


def _delete_drafts(drafts: list[Location]) -> None:
    for draft in drafts:
        if (draft / RECORD).exists():
            warnings.warn(
                f"{draft} holds an edit that was killed and that another program has overtaken; "
                "delete it unless you need its files",
                stacklevel=2,
            )
        else:
            delete_tree(draft)
