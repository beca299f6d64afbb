"""One name for a tensor that a live model and its published folder call differently."""

from __future__ import annotations

import re
from collections.abc import Sequence

#: Replacements that give two keys of one tensor the same name. They act on "." + key.
Spelling = Sequence[tuple[re.Pattern[str], str]]


def spelling_of(*replacements: tuple[str, str]) -> Spelling:
    return [(re.compile(pattern), replacement) for pattern, replacement in replacements]


def spelled(key: str, spelling: Spelling) -> str:
    """The name, which begins with a dot."""
    name = "." + key.replace("/", ".")
    for pattern, replacement in spelling:
        name = pattern.sub(replacement, name)
    return name


#: What wrappers add, and the older names of PyTorch's own layers.
PLAIN = spelling_of(
    (r"\.(module|_orig_mod|_(fsdp|checkpoint)_wrapped_module)(?=\.)", ""),
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
    (r"\.weight_g$", ".parametrizations.weight.original0"),
    (r"\.weight_v$", ".parametrizations.weight.original1"),
)
#: What transformers renames on load, in the families where no value changes with the name.
RENAMED = spelling_of(
    (r"\.((base|language|vision|text|timm)_)?model(?=\.)", ""),
    (r"\.embed_out\.", ".lm_head."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    (r"\.encoder\.layer\.", ".layers."),
    (r"\.attention\.(?:attention|self)\.(?=(query|key|value)\.)(.)\w+", r".attention.\2_proj"),
    (r"\.(self|relative_position_bias)(?=\.relative_position_)", ""),
    (r"\.attention\.output\.dense\.", ".attention.o_proj."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
)
