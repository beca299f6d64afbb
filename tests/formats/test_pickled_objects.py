"""What the pickles of live objects come to, against the libraries that wrote them."""

import io
import pickle

import numpy as np
import pytest

import ckpt
from ckpt import errors
from fixtures.pickle_values import WIDE
from tests.formats.support import refuses
from tests.formats.test_pytorch import arrays, model
from tests.robustness.forging import written
from tests.support import assert_same, assert_same_tree

pytestmark = pytest.mark.heavy


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("zipped", [True, False])
def test_weights_as_old_versions_pickled_them(tmp_path, torch, zipped):
    weight, layer = torch.tensor(WIDE), torch.nn.Module()
    with pytest.warns(match="TypedStorage"):
        torch.storage._reset_warn_typed_storage_removal()
        view = weight.storage(), 0, (20, 5), (5, 1)
    layer._parameters |= {
        "flags": Reduced(torch.nn.Parameter, (weight,), (True, False, None)),
        "state": Reduced(torch.nn.Parameter, (), (weight, -weight, None, True, False)),
        "tensor": Reduced(torch.nn.Parameter, (Reduced(torch.FloatTensor, (), view),)),
        "unknown": Reduced(Reduced, (True,)),
    }
    saved = {"layer": layer, "lazy": torch.nn.UninitializedParameter()}
    torch.save(saved, path := tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    assert {fault.key for fault in ckpt.verify(path).unchecked} == {"layer/unknown", "lazy"}
    expected = dict.fromkeys(["layer/flags", "layer/state", "layer/tensor"], WIDE)
    assert_same(ckpt.load(path, exclude=["layer/unknown", "lazy"]), expected)


@pytest.mark.parametrize("how", ["zip", "legacy", "pickle"])
def test_only_what_a_state_dict_leaves_out_goes_without_a_key(tmp_path, torch, how):
    net, path = model(torch), tmp_path / "m.pt"
    net.register_buffer("cache", torch.ones(1), persistent=False)
    net.mask, net.tables = torch.ones(2), {"a": [torch.ones(3)]}
    net.heads = [torch.nn.Linear(1, 2, bias=False)]
    net[0].weight.scale = torch.ones(4)
    if how == "pickle":
        written(path, pickle.dumps(net))
    else:
        torch.save(net, path, _use_new_zipfile_serialization=how == "zip")
    more = {"UNPLACED.heads.0.weight": net.heads[0].weight.data}
    more["UNPLACED.0.weight.scale"] = net[0].weight.scale
    assert_same(ckpt.load(path), arrays(net.state_dict() | more))


def test_a_pickle_whose_every_tensor_is_unplaced(tmp_path, torch):
    net = torch.nn.Module()
    net.layers = [torch.nn.Linear(1, 2, bias=False)]
    np.save(tmp_path / "m.npy", {"net": net})
    for path in tmp_path / "m.npy", written(tmp_path / "m.pkl", pickle.dumps({"net": net})):
        ((key, weight),) = ckpt.load(path).items()
        assert key.startswith("UNPLACED.") and key.endswith("net.layers.0.weight")
        assert_same(weight, net.layers[0].weight.detach().numpy())


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_module_and_a_conjugate_in_torchscript(tmp_path, torch):
    net = torch.nn.Linear(2, 2)
    net.register_buffer("phase", torch.tensor([1 + 2j]).conj())
    expected = arrays({key: each.resolve_conj() for key, each in net.state_dict().items()})
    torch.jit.save(torch.jit.trace(net, torch.ones(2)), path := tmp_path / "m.pt")
    assert_same(ckpt.load(path), expected)
    torch.save(torch.compile(net, backend="eager"), path)
    assert_same(ckpt.load(path), {f"_orig_mod.{key}": each for key, each in expected.items()})


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_and_jax_arrays_in_a_plain_pickle(tmp_path, torch, protocol):
    jnp = pytest.importorskip("jax.numpy")
    saved = {"torch": torch.tensor(WIDE).T[1:], "jax": jnp.array(WIDE), "small": jnp.array(WIDE[0])}
    path = written(tmp_path / "m.pkl", pickle.dumps(saved, protocol))
    assert_same(ckpt.load(path), {"torch": WIDE.T[1:], "jax": WIDE, "small": WIDE[0]})


def test_a_config_gives_its_plain_values(tmp_path, torch):
    plain = {"lr": 0.1, "layers": [1, {"rate": "${lr}"}], "unset": "???", "none": None, "empty": {}}
    saved = {"config": pytest.importorskip("omegaconf").OmegaConf.create(plain)}
    torch.save(saved, tmp_path / "m.pt")
    for path in tmp_path / "m.pt", written(tmp_path / "m.pkl", pickle.dumps(saved, 0)):
        assert_same_tree(ckpt.load_tree(path), {"config": plain})


@pytest.mark.filterwarnings("ignore")  # TorchScript is deprecated
def test_a_package_of_several_objects(tmp_path, torch, monkeypatch):
    from torch.package import PackageExporter, package_exporter

    monkeypatch.setattr(package_exporter, "_gate_torchscript_serialization", False)
    nets = {"plain": model(torch), "script": torch.jit.script(model(torch))}
    nets["graph"] = torch.fx.symbolic_trace(model(torch))
    with PackageExporter(path := tmp_path / "m.pt") as exporter:
        exporter.extern("**")
        exporter.save_text("nets", "notes.txt", "some notes")
        for name, net in nets.items():
            exporter.save_pickle("nets", name, net)
        nets["saved.pt"] = model(torch)
        torch.save(nets["saved.pt"].state_dict(), file := io.BytesIO())
        exporter.save_binary("nets", "saved.pt", file.getvalue())
    states = {f"nets/{name}": arrays(net.state_dict()) for name, net in nets.items()}
    expected = {f"{name}/{key}": states[name][key] for name in states for key in states[name]}
    assert_same(ckpt.load(path), expected)


@pytest.mark.filterwarnings("ignore")
def test_an_export_with_ties_and_many_dtypes(tmp_path, torch):
    net = model(torch).eval()
    net.register_parameter("tied", net[0].weight)
    net.register_buffer("cache", torch.ones(1), persistent=False)
    for name in ["bool", "int16", "uint16", "uint64", "bfloat16", "float8_e5m2", "complex64"]:
        net.register_buffer(f"as_{name}", torch.arange(3).to(getattr(torch, name)))
    program = torch.export.export(net, (torch.ones(2, 3),))
    torch.export.save(program, path := tmp_path / "m.pt2")
    assert_same(ckpt.load(path), arrays(net.state_dict() | program.constants))
    data = path.read_bytes()
    written(
        path, data.replace(net[0].weight.detach().numpy().tobytes(), np.ones(6, "f4").tobytes())
    )
    refuses(path, errors.DataLossError, "checksum")
