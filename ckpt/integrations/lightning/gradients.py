"""The gradients of a step that is saved while they accumulate. Lightning's own files lose them."""

from __future__ import annotations

from typing import Any

from ckpt.integrations.lightning.packages import ranks_of


def gradients_so_far(trainer: Any) -> dict[str, Any]:
    """The ranks' mean, since each has gradients of its own until the optimizer's step."""
    weights, gradients = dict(trainer.lightning_module.named_parameters()), {}
    own = [name for name, weight in weights.items() if weight.grad is not None]
    names: set[str] = ranks_of(trainer).agree(lambda: own, lambda each: set().union(*each))
    for name in sorted(names):
        weight = weights[name]
        summand = weight.new_zeros(weight.shape) if weight.grad is None else weight.grad.clone()
        mean = trainer.strategy.reduce(summand, reduce_op="mean")
        if trainer.is_global_zero:
            gradients[name] = mean.cpu()
    return gradients


def put_back_gradients(module: Any, gradients: dict[str, Any]) -> None:
    for name, weight in module.named_parameters():
        if name in gradients:
            weight.grad = gradients[name].to(weight)
