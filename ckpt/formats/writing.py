"""Writing a source in a format."""

from __future__ import annotations

from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.source import Source
from ckpt.edits.rekey import selected
from ckpt.errors import InvalidArgumentError
from ckpt.formats.builtin import BUNDLE, SAFETENSORS
from ckpt.formats.bundle.file_names import delete_bundle, index_file
from ckpt.formats.driver import Driver, Feature
from ckpt.formats.folders import is_file, is_prefix
from ckpt.formats.probe import LIST_ENDING
from ckpt.fs.location import Location
from ckpt.storage.options import SaveOptions
from ckpt.storage.single_file import taken
from ckpt.tensorflow.state_file import STATE_FILE


def unsupported(source: Source, format: Driver) -> dict[str, str]:
    """The keys that keep a source from being written in a format, each with the reason."""
    return {key: why for key, why in _misfits(source, format).items() if key != OBJECT_GRAPH_KEY}


def check_target(target: Location, format: Driver, options: SaveOptions) -> None:
    """Raise whatever refusal of `write_source` can be known without the tensors."""
    if options.max_shard_size is not None and not format.can(Feature.SHARDS):
        raise InvalidArgumentError(
            f"{target}: {format.name} is always one file; drop max_shard_size (--max-shard-size), "
            "or write a bundle or safetensors"
        )
    if options.overwrite:
        return
    # Whatever this name opens would be replaced or hidden, in any format.
    files = [index_file(target), target, target.with_ending(LIST_ENDING)]
    if format is BUNDLE and target.name == STATE_FILE:
        files.remove(target)
    if format is SAFETENSORS and target.name.lower().endswith(LIST_ENDING):
        files.append(target.parent / target.name[: -len(LIST_ENDING)])
    for file in filter(is_file, files):
        raise taken(file)


def write_source(source: Source, target: Location, format: Driver, options: SaveOptions) -> None:
    check_target(target, format, options)
    if misfits := _misfits(source, format):
        if misfits.keys() != {OBJECT_GRAPH_KEY}:
            raise refusal(unsupported(source, format), format, target)
        source = selected(source, None, OBJECT_GRAPH_KEY)
    assert format.writer
    format.writer.write(source, target, options)
    # A bundle with this prefix would be opened in place of the new file.
    if format is not BUNDLE and is_prefix(target):
        delete_bundle(target)


def refusal(misfits: dict[str, str], format: Driver, target: object) -> InvalidArgumentError:
    """The error that lists all that `unsupported` found."""
    count = "1 tensor" if len(misfits) == 1 else f"{len(misfits)} tensors"
    lines = "".join(f"\n  {key!r}: {why}" for key, why in sorted(misfits.items()))
    return InvalidArgumentError(
        f"{target}: {format.name} cannot hold {count}:{lines}\nNothing was written. Leave them out "
        "with --skip-unsupported or --exclude (in Python, exclude=), or write a bundle."
    )


def _misfits(source: Source, format: Driver) -> dict[str, str]:
    assert format.writer
    return dict(format.writer.rejects(source))
