"""`use_ema` on the layouts of PyTorch's libraries."""

import numpy as np
import pytest

import ckpt
from tests.support import assert_same

SHAPES = {"token": (3,), "net.0.weight": (2, 3), "net.0.bias": (2,), "net.1.weight": (2,)}
RAW = {name: np.full(shape, at, np.float32) for at, (name, shape) in enumerate(SHAPES.items())}
MEAN = {name: value + 10 for name, value in RAW.items()}
STATISTICS = {
    "net.1.running_mean": np.ones(2, np.float32),
    "net.1.num_batches_tracked": np.array(5),
}
MODEL, AVERAGED, N = RAW | STATISTICS, MEAN | STATISTICS, np.array(7)


def under(prefix, model):
    return {prefix + name: value for name, value in model.items()}


def promoted(folder, state, subtree=None):
    path = ckpt.save(folder / "m.pt", state)
    return ckpt.load(ckpt.convert(path, folder / "out.npz", use_ema=True, subtree=subtree))


PAIR = {"initted": np.array(True), "step": N} | under("online_model.", MODEL)
PAIR |= under("ema_model.", AVERAGED)
DOTLESS = {name.replace(".", ""): value for name, value in MEAN.items()}
DOTLESS |= {"decay": np.array(0.5), "num_updates": N}
LISTED = {"decay": 0.5, "shadow_params": [*MEAN.values()], "collected_params": [*RAW.values()]}
LAYOUTS = {
    "timm": ("state_dict", {"state_dict": MODEL, "state_dict_ema": under("module.", AVERAGED)}),
    "BasicSR": ("params", {"params": MODEL, "params_ema": AVERAGED}),
    "ema-pytorch": ("online_model", PAIR),
    "ema-pytorch beside its model": ("model", {"model": MODEL, "ema": PAIR}),
    "torch_ema": ("model", {"model": MODEL, "ema": LISTED}),
    "LitEma": (
        "state_dict/model",
        {
            "state_dict": under("model.", MODEL)
            | under("model_ema.", DOTLESS)
            | under("vae.", {"w": N})
        },
    ),
    "MMEngine": (
        "state_dict",
        {"state_dict": AVERAGED, "ema_state_dict": {"steps": N} | under("module.", MODEL)},
    ),
    "Lightning": (
        "state_dict",
        {
            "state_dict": AVERAGED,
            "current_model_state": MODEL,
            "averaging_state": {"n_averaged": N},
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_model_is_the_averaged_one(tmp_path, layout):
    subtree, state = LAYOUTS[layout]
    assert_same(promoted(tmp_path, state, subtree), AVERAGED)


def test_what_looks_like_a_setting_is_promoted_with_its_model(tmp_path):
    state = {
        "model": RAW | {"cell.decay": np.array(1.0)},
        "ema": MEAN | {"cell.decay": np.array(2.0)},
    }
    assert_same(promoted(tmp_path, state), under("model/", state["ema"]))


def test_a_tied_weight_is_listed_once(tmp_path):
    state = {"model": MODEL | {"head": RAW["token"]}, "ema": LISTED}
    assert_same(promoted(tmp_path, state, "model"), AVERAGED | {"head": MEAN["token"]})


@pytest.mark.parametrize(
    "state",
    [
        {"model": MODEL | {"frozen": np.zeros(2, np.float32)}, "ema": LISTED},
        {"model": MODEL, "teacher": AVERAGED, "ema": LISTED},
        {"model": dict(reversed(MODEL.items())), "ema": LISTED},
        {"g": MODEL, "g_ema": AVERAGED, "d": {"w": np.ones(4)}, "d_ema": {"v": np.ones(4)}},
        under("model.", MODEL | {"net0.bias": np.ones(2)}) | under("model_ema.", DOTLESS),
    ],
)
def test_a_layout_that_is_not_certain_is_refused(tmp_path, state):
    with pytest.raises(ckpt.InvalidArgumentError, match=r"ema.*no model matches its own"):
        promoted(tmp_path, state)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["torch", "diffusers"])
def test_real_averages_give_their_outputs(torch, tmp_path, library):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)).eval()
    if library == "torch":
        ema = torch.optim.swa_utils.AveragedModel(model)
    else:
        ema = pytest.importorskip("diffusers.training_utils").EMAModel(model.parameters())
    for _ in range(3):
        for weight in model.parameters():
            weight.data.normal_()
        ema.update_parameters(model) if library == "torch" else ema.step(model.parameters())
    torch.save({"model": model.state_dict(), "slow": ema.state_dict()}, path := tmp_path / "m.pt")
    raw = model(x := torch.randn(3, 2))
    if library == "diffusers":
        ema.copy_to(model.parameters())
    expected = (ema if library == "torch" else model)(x)
    out = ckpt.convert(path, tmp_path / "out.pt", use_ema=True, subtree="model")
    model.load_state_dict(torch.load(out))
    assert torch.equal(model(x), expected) and not torch.equal(raw, expected)
