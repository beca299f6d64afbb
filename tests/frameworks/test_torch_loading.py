"""Restoring into PyTorch's objects where they differ from those that were saved."""

import copy
import re

import numpy as np
import pytest

import ckpt

torch = pytest.importorskip("torch", reason="needs PyTorch: pip install torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch import nn, optim  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict  # noqa: E402

from tests.frameworks import torch_jobs  # noqa: E402
from tests.frameworks.torch_jobs import JOBS, WIDTH, Job  # noqa: E402

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


def alike(**more):
    """Layers of one shape, so that only their names tell their moments apart."""
    model = nn.Sequential()
    for name in "abc":
        model.add_module(name, more.pop(name, None) or nn.Linear(WIDTH, WIDTH))
    for name, layer in more.items():
        model.add_module(name, layer)
    return model


def adam(model=None, arrange=list, kind=optim.Adam):
    model = model or alike()
    return Job(model, kind(arrange(list(model.parameters())), lr=0.01))


def trained(job):
    for step in range(2):
        job.train(step)
    return job


def moments(job):
    state = job.optimizer.state
    return {
        name: state[each]["exp_avg"].tolist()
        for name, each in job.model.named_parameters()
        if each in state
    }


def snapshot(state):
    return repr(copy.deepcopy({name: part.state_dict() for name, part in state.items()}))


def assert_refused(path, state, match, **how):
    before = snapshot(state)
    with pytest.raises(ckpt.InvalidArgumentError, match=match) as caught:
        ckpt.restore(path, state, **how)
    assert snapshot(state) == before and not caught.value.overwritten


def by_ckpt(job, folder):
    return ckpt.save(folder / "step", job.state)


def by_dcp(job, folder):
    model, optimizer = get_state_dict(job.model, job.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder, no_dist=True)
    return folder


def by_torch_save(job, folder):
    folder.mkdir(exist_ok=True)
    torch.save({name: part.state_dict() for name, part in job.state.items()}, folder / "step.pt")
    return folder / "step.pt"


def two_groups(parameters):
    return [{"params": parameters[::2], "lr": 0.1}, {"params": parameters[1::2], "eps": 0.1}]


@pytest.mark.parametrize("save", [by_ckpt, by_dcp])
@pytest.mark.parametrize(
    ("before", "after"),
    [(list, lambda p: p[::-1]), (two_groups, lambda p: two_groups(p[4:] + p[:4])[::-1])],
)
def test_moments_and_settings_go_by_name(tmp_path, save, before, after):
    old, new = trained(adam(arrange=before)), adam(arrange=after)
    assert ckpt.restore(save(old, tmp_path), new.state).ok
    assert torch.equal(new.train(2), old.train(2)) and moments(new) == moments(old)


def test_param_names_tell_an_optimizer_that_stands_alone(tmp_path):
    old, new = alike(), alike()
    old = trained(Job(old, optim.Adam(old.named_parameters())))
    new = Job(new, optim.Adam([*new.named_parameters()][::-1]))
    torch.save(old.optimizer.state_dict(), tmp_path / "optimizer.pt")
    ckpt.restore(tmp_path / "optimizer.pt", new.optimizer)
    assert moments(new) == moments(old)
    assert new.optimizer.param_groups[0]["param_names"][0] == "c.bias"


@pytest.mark.parametrize("view", [nn.Module.state_dict, lambda m: dict(m.named_parameters())])
def test_loose_tensors_name_their_moments_too(tmp_path, view):
    old, new = trained(adam()), adam(arrange=lambda p: p[::-1])
    path = ckpt.save(tmp_path / "m", {"optimizer": old.optimizer, "model": view(old.model)})
    ckpt.restore(path, {"optimizer": new.optimizer, "model": view(new.model)})
    assert moments(new) == moments(old)


def named(model):
    return Job(model, optim.Adam(model.named_parameters()))


def moving(**layers):
    kinds = "weight", "bias"
    return {f"model/{old}.{k}": f"model/{new}.{k}" for old, new in layers.items() for k in kinds}


@pytest.mark.parametrize("save", [by_ckpt, by_dcp, by_torch_save])
@pytest.mark.parametrize("name", ["m", "m.pt", "m.safetensors", None])
@pytest.mark.parametrize(
    ("layers", "edit"),
    [
        (3, {"rename": moving(a="b", b="a")}),
        (2, {"rename": moving(b="a", c="b"), "exclude": "model/a.*"}),
    ],
)
def test_the_names_follow_a_rename(tmp_path, save, name, layers, edit):
    old, new = trained(named(alike())), named(alike()[:layers])
    path = save(old, tmp_path / "old")
    if name:
        path, edit = ckpt.convert(path, tmp_path / name, **edit), {}
    assert ckpt.restore(path, new.state, **edit).ok
    assert moments(new)["a.weight"] == moments(old)["b.weight"]
    assert torch.equal(new.model.a.weight, old.model.b.weight)


def swapped(key):
    return re.sub(r"/([ab])\.", lambda found: "/b." if found[1] == "a" else "/a.", key)


@pytest.mark.parametrize("name", ["m", "m.pt", None])
@pytest.mark.parametrize("edit", [{}, {"exclude": "*/c.*"}, {"include": "optimizer/*"}])
def test_a_rename_may_change_the_names_of_the_state_too(tmp_path, name, edit):
    old, new = trained(adam()), named(alike())
    path, rename = by_dcp(old, tmp_path / "old"), swapped
    if name:
        path, rename = ckpt.convert(path, tmp_path / name, rename=rename), None
    state = {"optimizer": new.optimizer} if "include" in edit else new.state
    assert ckpt.restore(path, state, rename=rename, **edit).ok
    assert moments(new)["a.weight"] == moments(old)["b.weight"]
    assert moments(new)["b.bias"] == moments(old)["a.bias"]


def test_state_of_no_parameter_is_not_loaded(tmp_path):
    old, new = trained(adam()), adam()
    model, optimizer = get_state_dict(old.model, old.optimizer)
    optimizer["state"]["z.bias"] = optimizer["state"].pop("a.bias")
    torch.save({"model": model, "optimizer": optimizer}, path := tmp_path / "m.pt")
    assert_refused(path, new.state, r"(?s)unexpected.*z\.bias")
    ckpt.restore(path, new.state, strict=False)
    assert len(new.optimizer.state) == 5


def test_positions_do_not_follow_a_rename(tmp_path):
    path = by_torch_save(trained(adam()), tmp_path)
    assert_refused(path, adam().state, "surely 'model/a.weight'", rename=moving(a="b", b="a"))


def test_two_models_with_the_same_names_keep_their_own_moments(tmp_path):
    old, new = [trained(named(alike())) for _ in "gd"], [named(alike()) for _ in "gd"]
    saved = [{name: part.state_dict() for name, part in job.state.items()} for job in old]
    torch.save(saved, tmp_path / "m.pt")
    ckpt.restore(tmp_path / "m.pt", [job.state for job in new])
    assert [*map(moments, new)] == [*map(moments, old)]


@pytest.mark.parametrize("save", [by_ckpt, by_torch_save])
def test_a_step_that_was_taken_apart_and_joined_resumes(tmp_path, save):
    old, new = trained(adam()), adam()
    with ckpt.open(save(old, tmp_path)) as step:
        path = ckpt.save(tmp_path / "joined", step.select("model/*") | step.select("optimizer/*"))
        assert ckpt.restore(path, new.state).ok
    assert torch.equal(new.train(2), old.train(2))
    loaded = ckpt.load_tree(path, native=True)["optimizer"]["state"][0]["step"]
    assert torch.is_tensor(loaded) == (save is by_ckpt)


@pytest.mark.parametrize("part", ["*/exp_avg", "*/step"])
def test_a_part_of_each_parameters_state_is_refused(tmp_path, part):
    assert_refused(by_ckpt(trained(adam()), tmp_path), adam().state, "would lack", exclude=part)


def test_a_scheduler_of_other_groups_is_refused(tmp_path):
    old, new = adam(), adam(arrange=two_groups)
    for job in old, new:
        job.others["scheduler"] = optim.lr_scheduler.StepLR(job.optimizer, 1)
    assert_refused(by_ckpt(old, tmp_path), new.state, "rates for 1 groups", strict=False)


@pytest.mark.parametrize("save", [by_ckpt, by_dcp, by_torch_save])
@pytest.mark.parametrize(
    ("head", "how"),
    [(WIDTH, {"exclude": "model/c.*"}), (3, {"exclude": "model/c.*"}), (3, {"strict": False})],
)
def test_a_skipped_parameter_skips_its_moments(tmp_path, save, head, how):
    old, new = trained(adam()), adam(alike(c=nn.Linear(WIDTH, head)))
    report = ckpt.restore(save(old, tmp_path), new.state, **how)
    assert moments(new) == {n: v for n, v in moments(old).items() if not n.startswith("c.")}
    assert not report.unexpected and sum("exp_avg_sq" in name for name in report.skipped) == 2
    new.train(2)


@pytest.mark.parametrize("save", [by_ckpt, by_dcp, by_torch_save])
def test_a_new_layer_starts_afresh(tmp_path, save):
    old, new = trained(adam()), adam(alike(d=nn.Linear(WIDTH, 2)), lambda p: p[-2:] + p[:-2])
    assert_refused(path := save(old, tmp_path), new.state, "missing")
    assert ckpt.restore(path, new.state, exclude="model/d.*").ok
    assert moments(new) == moments(old)


@pytest.mark.parametrize("save", [by_ckpt, by_dcp])
def test_a_thawed_or_frozen_layer_is_reported(tmp_path, save):
    old, new = trained(adam(arrange=lambda p: p[:4])), adam(arrange=lambda p: p[2:])
    assert_refused(path := save(old, tmp_path), new.state, r"(?s)unexpected.*exp_avg.*c\.weight")
    ckpt.restore(path, new.state, strict=False)
    assert moments(new) == {n: v for n, v in moments(old).items() if n.startswith("b.")}


@pytest.mark.parametrize("save", [by_ckpt, by_dcp])
def test_filters_on_the_optimizer(tmp_path, save):
    old, new = trained(adam()), adam(arrange=lambda p: [{"params": p[::-1], "lr": 0.5}])
    weight = new.model.a.weight.clone()
    assert ckpt.restore(path := save(old, tmp_path), new.state, include="optimizer/state/*").ok
    assert moments(new) == moments(old) and torch.equal(new.model.a.weight, weight)
    assert ckpt.restore(path, new.state, exclude="*/lr").ok
    assert new.optimizer.param_groups[0]["lr"] == 0.5
    alone = adam()
    assert ckpt.restore(path, {"optimizer": alone.optimizer}, exclude="model/*").ok
    assert moments(alone) == moments(old)


@pytest.mark.parametrize("save", [by_ckpt, by_torch_save])
@pytest.mark.parametrize(
    ("build", "match"),
    [
        (lambda: adam(arrange=two_groups), "grouped otherwise|surely"),
        (lambda: adam(arrange=lambda p: p[:3]), "unexpected|surely"),
        (lambda: adam(kind=optim.SGD), "not saved by SGD"),
    ],
)
def test_an_optimizer_that_does_not_fit_changes_nothing(tmp_path, save, build, match):
    assert_refused(save(trained(adam()), tmp_path), trained(build()).state, match)


def test_an_order_that_cannot_be_told_or_followed_is_refused(tmp_path):
    backwards = adam(arrange=lambda p: p[::-1])
    assert_refused(by_torch_save(trained(adam()), tmp_path), backwards.state, r"wanted float32 \(")
    path = by_ckpt(trained(adam(kind=optim.LBFGS)), tmp_path)
    assert_refused(path, adam(None, lambda p: p[::-1], optim.LBFGS).state, "another order")
    old, new = adam(arrange=two_groups), adam(arrange=lambda p: two_groups(p)[::-1])
    for job in old, new:
        job.others["scheduler"] = optim.lr_scheduler.StepLR(job.optimizer, 1)
    assert_refused(by_ckpt(old, tmp_path), new.state, "scheduler's state")


def test_moments_are_cast_with_their_weights(tmp_path):
    old, new = trained(adam(kind=optim.NAdam)), adam(alike().bfloat16(), kind=optim.NAdam)
    path = by_ckpt(old, tmp_path)
    assert_refused(path, {"optimizer": new.optimizer}, "cast=True", exclude="model/*")
    ckpt.restore(path, new.state, cast=True)
    state = new.optimizer.state[new.model.a.weight]
    assert (state["exp_avg"].dtype, state["mu_product"].dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            lambda _: torch.amp.GradScaler("cpu", enabled=False),
            lambda _: torch.amp.GradScaler("cpu"),
        ),
        (
            lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 1),
            lambda optimizer: optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1),
        ),
    ],
)
def test_a_small_objects_refusal_comes_first(tmp_path, old, new):
    saved, fresh = trained(adam()), adam()
    path = ckpt.save(tmp_path / "m", saved.state | {"other": old(saved.optimizer)})
    assert_refused(path, fresh.state | {"other": new(fresh.optimizer)}, "'other'.*refuses")


def test_a_modules_refusal_comes_first(tmp_path):
    class Labelled(nn.Linear):
        def __init__(self, labels):
            super().__init__(WIDTH, WIDTH)
            self.labels = labels

        def get_extra_state(self):
            return self.labels

        def set_extra_state(self, labels):
            if labels != self.labels:
                raise ValueError("other labels")

    path = by_ckpt(trained(adam(alike(c=Labelled(["x"])))), tmp_path)
    assert_refused(path, adam(alike(c=Labelled(["y"]))).state, "'model/c'.*other labels")


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "parallel": nn.DataParallel,
    "in part": lambda m: nn.Sequential(m[0], torch.compile(m[1], backend="eager"), m[2]),
    "recomputed": lambda m: nn.Sequential(torch_jobs.recomputed(m[0]), *m[1:]),
}


@pytest.mark.parametrize("save", [by_ckpt, by_torch_save])
@pytest.mark.parametrize("after", WRAPPERS)
@pytest.mark.parametrize("before", WRAPPERS)
def test_wrapped_and_plain_models_take_each_others_steps(tmp_path, save, before, after):
    old, new = (adam(WRAPPERS[name](torch_jobs.layers())) for name in (before, after))
    with torch.compiler.set_stance("force_eager"):
        path = save(trained(old), tmp_path)
        assert ckpt.restore(path, new.state).ok
        assert torch.equal(new.train(2), old.train(2))
    module = new.model.module if after == "parallel" else new.model
    module.load_state_dict(ckpt.load_tree(path, like=new.state)["model"])
    assert save is by_torch_save or "model/1.running_mean" in ckpt.open(path)


def test_a_filter_may_spell_a_wrappers_name(tmp_path):
    old, new = adam(torch.compile(alike(), backend="eager")), adam()
    report = ckpt.restore(by_torch_save(old, tmp_path), new.state, exclude="model/_orig_mod.c.*")
    assert len(report.skipped) == 2 and torch.equal(new.model.a.weight, old.model.a.weight)


@pytest.mark.parametrize("name", ["old.pt", "old.safetensors"])
def test_hooks_upgrade_old_files(tmp_path, name):
    from safetensors.torch import save_file

    def build(norm):
        return nn.Sequential(norm(nn.Linear(100, 100)), nn.BatchNorm1d(100)).eval()

    old, new = build(nn.utils.weight_norm), build(nn.utils.parametrizations.weight_norm)
    state = {key: value for key, value in old.state_dict().items() if "num_batches" not in key}
    (torch.save if name.endswith(".pt") else save_file)(state, tmp_path / name)
    narrow = build(nn.utils.parametrizations.weight_norm).half()
    with pytest.raises(ckpt.InvalidArgumentError, match=r"(?s)unexpected.*weight_v"):
        ckpt.restore(tmp_path / name, narrow)
    assert ckpt.restore(tmp_path / name, new).ok
    assert torch.equal(new(batch := torch.randn(2, 100)), old(batch))


class Swapped(nn.Linear):
    """Before its version 2, it stored its weight transposed."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, facts, *rest):
        if facts.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, facts, *rest)


def test_a_migration_reaches_only_what_was_restored(tmp_path):
    old, new = alike(), alike(a=Swapped(WIDTH, WIDTH), b=Swapped(WIDTH, WIDTH))
    kept, calls = new.b.weight.clone(), []
    new.c.register_load_state_dict_post_hook(lambda *_: calls.append(1))
    ckpt.restore(ckpt.save(tmp_path / "m", old), new, exclude="b.*")
    assert torch.equal(new.a.weight, old.a.weight.T) and torch.equal(new.b.weight, kept)
    assert calls == [1]


@pytest.mark.parametrize("name", ["dcp", "m.safetensors", "m.pt"])
def test_without_versions_only_a_file_of_pytorchs_is_old(tmp_path, name):
    old, new = Swapped(3, 3), Swapped(3, 3)
    if name == "dcp":
        dcp.save(old.state_dict(), checkpoint_id=tmp_path / name, no_dist=True)
    else:
        ckpt.save(tmp_path / name, dict(old.state_dict()))
    ckpt.restore(tmp_path / name, new)
    assert torch.equal(new.weight, old.weight.T if name == "m.pt" else old.weight)


def test_moments_follow_weights_that_a_hook_renames(tmp_path):
    old = trained(adam(alike(a=nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH)))))
    new = adam(alike(a=nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))))
    assert ckpt.restore(by_ckpt(old, tmp_path), new.state).ok
    assert torch.equal(new.train(2), old.train(2))


@pytest.mark.parametrize("kind", ["Linear4bit", "Linear8bitLt"])
def test_an_adapter_on_quantized_weights(tmp_path, kind):
    import peft

    def build(seed):
        torch.manual_seed(seed)
        options = {} if kind == "Linear4bit" else {"has_fp16_weights": False}
        base = torch_jobs.bitsandbytes_layer(kind, **options)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0", "2"]))
        return adam(model, lambda all: [each for each in all if each.requires_grad])

    old, new, used = trained(build(0)), build(0), trained(build(0))
    path = by_ckpt(old, tmp_path)
    assert ckpt.restore(path, new.state).ok
    used.train(5)
    assert ckpt.restore(path, used.state, include=["*lora_*", "*.1.*", "optimizer/*"]).ok
    outputs = old.train(2)
    assert torch.equal(new.train(2), outputs) and torch.equal(used.train(2), outputs)
    if kind == "Linear4bit":
        assert_refused(path, build(1).state, "never loads it")


def test_a_subclass_with_other_settings_is_refused(tmp_path):
    old, new = JOBS["torchao's int8 weights"](), JOBS["torchao's int8 weights"]()
    path = by_ckpt(old, tmp_path)
    loaded = ckpt.load_tree(path, native=True)["model"]["0.weight"]
    assert torch.equal(loaded.dequantize(), old.model[0].weight.dequantize())
    made = ckpt.load_tree(path, like=new.state)["model"]["0.weight"]
    assert torch.equal(made.dequantize(), loaded.dequantize())
    new.model[0].weight.block_size = [WIDTH, 1]
    assert_refused(path, new.state, "block_size")


@pytest.mark.parametrize(
    "name", ["fused AdamW", "tied weights", "weight_norm", "Adafactor", "torchao's int8 weights"]
)
@pytest.mark.parametrize("save", [by_ckpt, by_torch_save])
def test_a_model_on_the_meta_device_gets_its_memory(tmp_path, name, save):
    old = trained(JOBS[name]())
    with torch.device("meta"):
        new = JOBS[name]()
    assert ckpt.restore(save(old, tmp_path), new.state).ok
    assert torch.equal(new.train(2), old.train(2))


def test_a_meta_parameter_keeps_its_hooks(tmp_path):
    model, calls = nn.Linear(2, 2, device="meta"), []
    model.weight.register_hook(lambda _: calls.append("gradient"))
    model.weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    ckpt.restore(ckpt.save(tmp_path / "m", nn.Linear(2, 2)), model)
    model(torch.ones(2)).sum().backward()
    assert calls == ["gradient", "accumulated"]


def test_pytorch_gets_its_dtypes_and_devices_back(tmp_path):
    state = {"dtype": torch.bfloat16, "device": torch.device("cuda:1"), "w": torch.ones(1)}
    path = ckpt.save(tmp_path / "m.pt", state)
    ckpt.convert(path, path, exclude="w", overwrite=True)
    assert dict(torch.load(path)) == {"dtype": torch.bfloat16, "device": torch.device("cuda:1")}


def test_a_recurrent_layer_on_the_meta_device(tmp_path):
    old, new = nn.LSTM(3, 3), nn.LSTM(3, 3, device="meta")
    ckpt.restore(ckpt.save(tmp_path / "m", old), new)
    assert torch.equal(new(batch := torch.rand(2, 3))[0], old(batch)[0])


def test_a_sparse_tensor_keeps_its_shape_and_a_parameter_its_identity(tmp_path):
    path = ckpt.save(
        tmp_path / "m", {"coo": torch.eye(3).to_sparse(), "csr": torch.eye(3).to_sparse_csr()}
    )
    parameter = nn.Parameter(torch.ones(3, 3).to_sparse())
    ckpt.restore(path, state := {"coo": parameter, "csr": torch.ones(3, 3).to_sparse_csr()})
    assert all(each.to_dense().equal(torch.eye(3)) for each in (parameter, state["csr"]))
    with pytest.raises(ckpt.InvalidArgumentError, match=r"has shape = \[4, 4\]"):
        ckpt.restore(path, state | {"coo": torch.eye(4).to_sparse()})


def test_a_buffer_that_no_checkpoint_holds_is_named(tmp_path):
    from accelerate import init_empty_weights
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    path = ckpt.save(tmp_path / "m", old := LlamaForCausalLM(config))
    with torch.device("meta"):
        new = LlamaForCausalLM(config)
    with pytest.raises(ckpt.InvalidArgumentError, match=r"rotary_emb.inv_freq: .* buffer"):
        ckpt.restore(path, new)
    assert all(each.is_meta for each in new.parameters())
    report = ckpt.restore(path, new, strict=False, exclude="lm_head*")
    assert new.lm_head.weight.is_meta and report.skipped == ("lm_head.weight",)
    with init_empty_weights():
        new = LlamaForCausalLM(config)
    assert ckpt.restore(path, new).ok
    assert torch.equal(new(tokens := torch.arange(8)[None]).logits, old(tokens).logits)


def test_a_lazy_module_is_saved_before_its_first_run(tmp_path):
    old, new = torch_jobs.lazy(), torch_jobs.lazy()
    old[0](torch.ones(2, 5))
    path = ckpt.save(tmp_path / "m", old)
    assert ckpt.restore(path, new).ok
    assert torch.equal(new[0].weight, old[0].weight) and new[2].has_uninitialized_params()
    new(torch.ones(2, 5))
    assert_refused(path, {"m": new}, "missing", rename=[("^", "m/")])


def test_a_save_and_a_restore_leave_tensors_resizable(tmp_path):
    state = {"t": torch.ones(2, dtype=torch.bfloat16), "u": torch.ones(2)}
    ckpt.restore(ckpt.save_async(tmp_path / "m", state).result(), state)
    assert [len(each.resize_(1000)) for each in state.values()] == [1000, 1000]
    state["u"].untyped_storage().resize_(0)
    with pytest.raises(ckpt.InvalidArgumentError, match="no memory"):
        ckpt.save(tmp_path / "m", state)


def test_tensors_without_an_address_are_not_tied(tmp_path):
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    path = ckpt.save(tmp_path / "m", {"a": np.float32([1]), "b": np.float32([2])})
    ckpt.restore(path, state := {name: torch.zeros(1, device="lazy") for name in "ab"})
    assert [each.cpu().item() for each in state.values()] == [1, 2]


def test_an_object_gets_what_torch_load_would_give(tmp_path):
    class Holder:
        held = None

        def state_dict(self):
            return {"held": self.held}

        def load_state_dict(self, state):
            self.held = state["held"]

    torch.save({"x": {"held": [torch.ones(2), np.ones(2), np.float32(1)]}}, tmp_path / "m.pt")
    ckpt.restore(tmp_path / "m.pt", {"x": (holder := Holder())})
    assert [type(each) for each in holder.held[:2]] == [torch.Tensor, np.ndarray]
