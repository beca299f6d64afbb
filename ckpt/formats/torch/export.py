"""The .pt2 archive of `torch.export`. All its members lie in one folder:

models/NAME.json                            a program
data/weights/NAME_weights_config.json       by state-dict name: a member beside it, and the view
data/constants/NAME_constants_config.json   the same for constants and buffers that do not persist
data/sample_inputs/, extra/                 not read

PyTorch 2.8 has a `torch.save` zip, NAME.pt, in place of each config. Before, there was no folder,
and the two were serialized_state_dict.pt and serialized_constants.pt.
"""

from __future__ import annotations

from typing import Any

from ckpt.core.parsing import parse_json
from ckpt.errors import Error
from ckpt.formats.torch import OLD_EXPORT
from ckpt.formats.torch.archive import Archive
from ckpt.formats.torch.storages import StoredTensor, unreadable, untyped, view_of
from ckpt.formats.torch.unpickle import Unsupported
from ckpt.fs.zip_members import Member
from ckpt.storage.ranges import Read

_FOLDERS = {"weights": "data/weights/", "constants": "data/constants/"}
_FIRST_DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64"
_FIRST_DTYPES += " complex128 bool bfloat16"
_LATER_DTYPES = "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
_LATER_DTYPES += " uint32 uint64"
_DTYPES = dict(enumerate(_FIRST_DTYPES.split(), 1)) | dict(enumerate(_LATER_DTYPES.split(), 28))
_STRIDED = 7
_OLD_CONSTANTS = "serialized_constants.pt"


class Export(Archive):
    def _name_of(self, member: Member) -> str:
        return super()._name_of(member) or member.name

    def _object(self, read: Read) -> Any:
        """One program's tensors have their own names. Those of several begin with its name."""
        if OLD_EXPORT in self._members:
            weights, has_more = self._dict_in(OLD_EXPORT, read), _OLD_CONSTANTS in self._members
            return weights | self._dict_in(_OLD_CONSTANTS, read) if has_more else weights
        files = (name for name in self._members if name.startswith("models/"))
        names = [name.removeprefix("models/").removesuffix(".json") for name in files]
        if not (names := list(filter(None, names))):
            if any(name.startswith("data/aotinductor/") for name in self._members):
                raise Unsupported(
                    "it is a model that AOTInductor has compiled, whose weights lie in its machine "
                    "code; convert the archive of torch.export.save instead"
                )
            raise ValueError("it has no program")
        programs = {
            name: self._tensors(name, "weights", read) | self._tensors(name, "constants", read)
            for name in names
        }
        value = programs if len(names) > 1 else programs[names[0]]
        for folder in _FOLDERS.values():
            value |= self._plain({}, 0, (), folder)
        return value

    def _is_storage(self, name: str) -> bool:
        return super()._is_storage(name) and name not in self._checked

    def _tensors(self, program: str, kind: str, read: Read) -> dict[str, Any]:
        folder = _FOLDERS[kind]
        if (older := f"{folder}{program}.pt") in self._members:
            return self._dict_in(older, read)
        config = f"{folder}{program}_{kind}_config.json"
        try:
            entries = parse_json(self._content(config, read))["config"]
            return {key: self._tensor(folder, entry, read) for key, entry in entries.items()}
        except Error:
            raise
        except (TypeError, LookupError, AttributeError):
            raise ValueError(f"{config} is not a list of tensors") from None

    def _tensor(self, folder: str, entry: dict[str, Any], read: Read) -> Any:
        name, meta = folder + entry["path_name"], entry["tensor_meta"]
        if meta is None:
            self._checked.add(name)
            return unreadable("it is an object that only its own program can read")
        if entry["use_pickle"]:
            return self._inner(name, read)
        dtype = _DTYPES.get(meta["dtype"], f"number {meta['dtype']}")
        numbers = (meta["sizes"], meta["strides"], [meta["storage_offset"]])
        shape, strides, (first,) = ([each["as_int"] for each in some] for some in numbers)
        if meta["layout"] != _STRIDED:
            return unreadable("it is not a dense tensor", dtype, shape)
        storage = untyped(name, self._member(name).size)
        self.storages.setdefault(name, []).append(storage)
        if not storage.nbytes and all(shape):
            return unreadable("it was a fake tensor, so it has no values", dtype, shape)
        tensor: StoredTensor = view_of(storage, first, shape, strides, dtype=dtype)
        tensor.is_parameter = entry["is_param"] is True
        return tensor

    def _dict_in(self, name: str, read: Read) -> dict[str, Any]:
        value = self._inner(name, read) if self._member(name).size else {}
        if not isinstance(value, dict):
            raise ValueError(f"{name} holds no dict of tensors")
        return value
