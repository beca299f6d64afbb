"""Files and folders on any storage, with one behaviour, and the means to add more storage."""

from ckpt.fs.backend_options import Option, flush_caches, get_option, options, set_options
from ckpt.fs.contract import (
    API_VERSION,
    Capabilities,
    FileSystem,
    FileWriter,
    Reader,
    Stat,
    WriteOptions,
)
from ckpt.fs.file_objects import RandomAccessFile
from ckpt.fs.operations import (
    capabilities,
    children,
    copy,
    delete,
    delete_dir,
    exists,
    is_dir,
    make_dir,
    make_dirs,
    memory_region,
    open,
    random_access,
    rename,
    size,
    stat,
)
from ckpt.fs.plugins import register, schemes, unregister
from ckpt.fs.trees import delete_tree, glob, walk

__all__ = [
    "API_VERSION",
    "Capabilities",
    "FileSystem",
    "FileWriter",
    "Option",
    "RandomAccessFile",
    "Reader",
    "Stat",
    "WriteOptions",
    "capabilities",
    "children",
    "copy",
    "delete",
    "delete_dir",
    "delete_tree",
    "exists",
    "flush_caches",
    "get_option",
    "glob",
    "is_dir",
    "make_dir",
    "make_dirs",
    "memory_region",
    "open",
    "options",
    "random_access",
    "register",
    "rename",
    "schemes",
    "set_options",
    "size",
    "stat",
    "unregister",
    "walk",
]
