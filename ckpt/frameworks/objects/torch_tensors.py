"""The forms for PyTorch's tensors that are made of other tensors."""

from __future__ import annotations

from ckpt.frameworks.objects.form import Form


def tensor_form(value: object) -> Form | None:
    return None
