"""Google's BERT checkpoint, for `transformers.BertModel`."""

import ckpt

NAMES = [
    (r"^bert/", ""),
    (r"layer_(\d+)", r"layer/\1"),
    (r"_embeddings$", "_embeddings/weight"),
    (r"(kernel|gamma)$", "weight"),
    (r"beta$", "bias"),
    (r"/", "."),
]


def port(src, dst, model):
    edits = {"include": "bert/*", "strip_optimizer": True, "transpose": {"*/kernel": (1, 0)}}
    return ckpt.convert(src, dst, rename=NAMES, like=model.state_dict(), **edits)
