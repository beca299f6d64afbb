"""Opening a pickle that `pickle.dump` or Paddle wrote, and reading one within NumPy's files."""

from __future__ import annotations

from typing import Any, NoReturn

from ckpt.core.collector import collector_paused
from ckpt.core.parsing import malformed_as
from ckpt.core.source import Source, SourceInfo
from ckpt.formats.torch import is_joblibs_zlib, paddle
from ckpt.formats.torch.several_pickles import records_in
from ckpt.formats.torch.source import as_nested, damaged, leaves_of, note_counter, source_of
from ckpt.formats.torch.unpickle import JOBLIB, Unsupported, unpickle
from ckpt.formats.torch.values import FEW_FREE_VALUES, plain_values
from ckpt.storage.options import ReadOptions
from ckpt.storage.pages import Pages
from ckpt.storage.versioned_files import FileSet, VersionedFile


@collector_paused()
def open_pickle(file: VersionedFile, options: ReadOptions) -> Source:
    name = str(file.location)
    with file.reading(), malformed_as(lambda cause: damaged(name, cause)):
        if is_joblibs_zlib(file.head):
            raise Unsupported(JOBLIB)
        records = records_in(Pages.of_file(file), _refuse_outside)
        saved, simplified = plain_values(records, file.size)
        metadata = paddle.without_tables(saved) if isinstance(saved, dict) else {}
    leaves, tree = leaves_of(as_nested(saved), name, note_counter)
    if metadata or paddle.TENSOR in simplified:
        leaves = {key: paddle.as_paddle_sees(leaf) for key, leaf in leaves.items()}
    about = SourceInfo(name, "pickle", metadata, tree, simplified={"a pickle", *simplified})
    return source_of(about, FileSet(file), leaves, verify=False)


def value_at(content: bytes | Pages, start: int) -> tuple[Any, int]:
    """The plain value of the pickle at `start`, and where that ends. Raises ValueError."""
    root, stop = unpickle(content, start, _refuse_outside)
    return plain_values(root, stop - start, FEW_FREE_VALUES)[0], stop


def _refuse_outside(name: Any) -> NoReturn:
    raise Unsupported("its pickle refers to data outside of it, as one from within an archive does")
