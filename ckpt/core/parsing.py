"""JSON and protocol buffers, with a bound on what their parsers build.

Both bounds count bytes that may begin a value, which is far quicker than parsing. Text that holds
such bytes counts too, so a writer asks the same question before it stores anything.
"""

from __future__ import annotations

import json
from typing import Any

from ckpt.core.limits import MAX_JSON_VALUES, MAX_MESSAGE_FIELDS


def json_fault(text: str | bytes) -> str | None:
    if len(text) > MAX_JSON_VALUES:
        count = sum(map(text.count, ",[{") if isinstance(text, str) else map(text.count, b",[{"))
        if count > MAX_JSON_VALUES:
            return f"it is over the limit of {MAX_JSON_VALUES} JSON values"
    return None


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError."""
    if fault := json_fault(text):
        raise ValueError(fault)
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deep") from None


def message_fault(data: bytes, tags: bytes) -> str | None:
    """`tags` has the first byte of each repeated field, at any depth."""
    if len(data) > MAX_MESSAGE_FIELDS:
        padded = {tag | 0x80 for tag in tags}  # a varint may be longer than it needs to be
        if sum(map(data.count, padded.union(tags))) > MAX_MESSAGE_FIELDS:
            return f"it is over the limit of {MAX_MESSAGE_FIELDS} fields"
    return None


def parse_message(kind: Any, data: bytes, tags: bytes) -> Any:
    """Raises ValueError."""
    if fault := message_fault(data, tags):
        raise ValueError(fault)
    try:
        return kind.FromString(data)
    except MemoryError:
        raise
    except Exception:  # the library's implementations differ
        raise ValueError("it is not a valid protocol buffer") from None
