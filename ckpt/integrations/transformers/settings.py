"""A `Trainer`'s settings: those that are refused, and those that its manager goes by."""

from __future__ import annotations

from numbers import Real
from typing import Any

from transformers.utils import is_sagemaker_dp_enabled, is_sagemaker_mp_enabled

from ckpt.errors import InvalidArgumentError, UnimplementedError
from ckpt.integrations.transformers.internals import UPLOADERS
from ckpt.manager.for_trainers import adopt_rules, given_rules, ranking_metric
from ckpt.manager.manager import CheckpointManager

_ARGUMENTS = {
    "max_to_keep": "save_total_limit",
    "best_metric": "metric_for_best_model",
    "best_mode": "greater_is_better",
}


def refusal(what: str, advice: str = "") -> UnimplementedError:
    advice = advice or "it serves one process, DDP and FSDP2, so leave the others to the Trainer"
    return UnimplementedError(f"use_manager does not work with {what}; {advice}")


def refuse_other_setups(trainer: Any) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    kind, mesh = accelerator.distributed_type, accelerator.parallelism_config
    setups = {
        "DeepSpeed": trainer.is_deepspeed_enabled or args.deepspeed,
        "Megatron-LM": kind == "MEGATRON_LM",
        "XLA (TPU)": kind == "XLA" or trainer.is_fsdp_xla_enabled,
        "SageMaker": is_sagemaker_mp_enabled() or is_sagemaker_dp_enabled(),
        "FSDP1": trainer.is_fsdp_enabled and accelerator.state.fsdp_plugin.fsdp_version != 2,
        "tensor parallelism": mesh and mesh.tp_enabled,
        "context or sequence parallelism": mesh and (mesh.cp_enabled or mesh.sp_enabled),
        "a model that was sharded as it loaded": trainer.is_distributed_loading_by_transformers,
    }
    if name := next(filter(setups.get, setups), None):
        raise refusal(name)
    if "layerwise" in args.optim:
        raise refusal("a layerwise optimizer", "it hides its state, so choose another")
    if args.save_on_each_node:
        raise refusal("save_on_each_node", "give the manager a folder that all nodes can reach")
    if args.push_to_hub and args.hub_strategy != "end":
        raise refusal("push_to_hub of checkpoints", "set hub_strategy='end' to push only the model")


def refuse_uploaders(trainer: Any) -> None:
    """A callback knows its settings only once training has begun."""
    for callback in trainer.callback_handler.callbacks:
        for kind in type(callback).__mro__:
            name, uploading = UPLOADERS.get(kind.__name__, ("", True))
            if getattr(callback, name, None) == uploading:
                what = f"a {kind.__name__} that uploads checkpoints"
                raise refusal(what, "turn that off, and give the manager the URL of a bucket")


def agree_on_retention(args: Any, manager: CheckpointManager) -> None:
    """Either may set a rule. As in the trainer, no limit keeps all, and "loss" is "eval_loss"."""
    given, rules = given_rules(manager), dict[str, Any]()
    if args.eval_strategy != "no" and (metric := given.get("best_metric", ranking_metric(manager))):
        rules["best_metric"] = _of_evaluation(metric)
        given |= {name: rules[name] for name in given.keys() & rules.keys()}
    if args.eval_strategy != "no" and args.metric_for_best_model:
        rules["best_metric"] = _of_evaluation(args.metric_for_best_model)
        rules["best_mode"] = "max" if args.greater_is_better else "min"
    if (args.save_total_limit or 0) > 0:
        rules["max_to_keep"] = args.save_total_limit
    for name, rule in rules.items():
        if given.get(name, rule) != rule:
            theirs = _ARGUMENTS[name]
            raise InvalidArgumentError(
                f"the manager's {name}={given[name]!r} contradicts the Trainer's "
                f"{theirs}={getattr(args, theirs)!r}; give only one of them"
            )
    adopt_rules(manager, **{"max_to_keep": given.get("max_to_keep")} | rules)


def saves_in_mid_run(trainer: Any) -> bool:
    """Whether a save is still to come that the training will go on from."""
    args, state = trainer.args, trainer.state
    if args.save_strategy == "steps":
        every = state.save_steps
        return bool(every > 0 and (state.global_step // every + 1) * every < state.max_steps)
    if args.save_strategy == "epoch":
        return bool(state.epoch + 1 < state.num_train_epochs)
    return bool(args.save_strategy == "best" and state.global_step < state.max_steps)


def metrics_of_step(trainer: Any, manager: CheckpointManager) -> dict[str, float]:
    """What was logged at this very step: an earlier evaluation scored other weights."""
    args, state, logged = trainer.args, trainer.state, dict[str, Any]()
    for entry in reversed(state.log_history):
        if entry.get("step") != state.global_step:
            break
        logged = entry | logged
    scores = {name: each for name, each in logged.items() if name.startswith("eval_")}
    if state.best_global_step == state.global_step and args.metric_for_best_model:
        scores[_of_evaluation(args.metric_for_best_model)] = state.best_metric
    metrics = {"loss": logged.get("loss"), **scores}
    metrics = {name: float(each) for name, each in metrics.items() if isinstance(each, Real)}
    wanted = ranking_metric(manager)
    # After an evaluation, the manager is to say that a metric of its own is not among them.
    is_ranked = wanted is None or wanted in metrics or (scores and not args.metric_for_best_model)
    return metrics if is_ranked else {}


def _of_evaluation(metric: str) -> str:
    return metric if metric.startswith("eval_") else f"eval_{metric}"
