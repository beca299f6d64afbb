"""PyTorch's files, against PyTorch itself."""

import collections
import json
import warnings

import numpy as np
import pytest

import ckpt
from ckpt import errors
from ckpt.frameworks.torch import torch_as_array
from ckpt.storage.versioned_files import FileSet
from tests.formats.support import refuses
from tests.support import FIXTURES, assert_same

pytestmark = pytest.mark.heavy

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES += " complex64 complex128 float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e8m0fnu"


def model(torch):
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_state_dict_both_ways(tmp_path, torch, zipped):
    state = model(torch).state_dict()
    torch.save(state, tmp_path / "theirs.bin", _use_new_zipfile_serialization=zipped)
    theirs = ckpt.open(tmp_path / "theirs.bin")
    assert_same(theirs, {key: tensor.numpy() for key, tensor in state.items()})
    ours = torch.load(ckpt.save(tmp_path / "m.pt", theirs, metadata={"a": "b"}), weights_only=True)
    (restored := model(torch)).load_state_dict(ours)
    torch.testing.assert_close(restored.state_dict(), state, rtol=0, atol=0)


def test_a_training_checkpoint_keeps_its_nesting(tmp_path, torch):
    net = model(torch)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    saved = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "name": "run"}
    torch.save(saved, tmp_path / "theirs.pt")
    bundle = ckpt.convert(tmp_path / "theirs.pt", tmp_path / "bundle")
    assert "optimizer/state/0/exp_avg" in ckpt.open(bundle)
    ours = torch.load(ckpt.convert(bundle, tmp_path / "ours.pt"), weights_only=True)
    assert ours.pop("name") == saved.pop("name")
    torch.testing.assert_close(ours, saved, rtol=0, atol=0)
    optimizer.load_state_dict(ours["optimizer"])


def test_an_edited_tree_keeps_its_dtypes(tmp_path, torch):
    tree = ckpt.open(ckpt.save(tmp_path / "m", {"a": {"lr": 0.1, "w": np.ones(2)}, "b": 1}))
    edited = tree.select(exclude="b").cast("float32")
    assert_same(ckpt.load(path := ckpt.save(tmp_path / "m.pt", edited)), edited)
    assert list(torch.load(path, weights_only=True)["a"]) == ["lr", "w"]


def test_a_renamed_and_cast_training_file_is_still_one(tmp_path, torch):
    net = model(torch)
    optimizer = torch.optim.Adam(net.parameters())
    weights = {f"_orig_mod.{key}": value for key, value in net.state_dict().items()}
    torch.save({"model": weights, "optimizer": optimizer.state_dict()}, tmp_path / "in.pt")
    renames = [(r"_orig_mod\.", ""), ("^optimizer", "adam")]
    ckpt.convert(tmp_path / "in.pt", tmp_path / "out.pt", rename=renames, cast="float16")
    saved = torch.load(tmp_path / "out.pt", weights_only=True)
    assert type(saved) is dict and list(saved) == ["model", "adam"]
    assert saved["adam"] == optimizer.state_dict()
    torch.testing.assert_close(saved["model"], dict(net.half().state_dict()), rtol=0, atol=0)


def test_views_parameters_and_settings(tmp_path, torch):
    grid = torch.arange(6.0).reshape(2, 3)
    saved = {"t": grid.T, "p": torch.nn.Parameter(grid), "dtype": torch.half, "size": grid.shape}
    torch.save(saved, tmp_path / "m.pt")
    tree = ckpt.load_tree(tmp_path / "m.pt")
    assert (tree.pop("dtype"), tree.pop("size")) == ("torch.float16", (2, 3))
    tree["t"][...] = -1  # in the file they share memory
    assert_same(tree["p"], grid.numpy())


def test_pytorch_sees_no_object_graph(tmp_path, torch):
    original = ckpt.open(FIXTURES / "tf/objects", exclude="*ITERATOR*")
    loaded = torch.load(ckpt.save(tmp_path / "m.pt", original), weights_only=True)
    assert set(original) - set(loaded) == {"_CHECKPOINTABLE_OBJECT_GRAPH"}


def test_the_shards_that_transformers_writes(tmp_path, torch):
    files = {key: f"pytorch_model-0000{n}-of-00002.bin" for n, key in enumerate(["a.w", "b.w"], 1)}
    for key, name in files.items():
        torch.save({key: torch.arange(3)}, tmp_path / name)
    listing = tmp_path / "pytorch_model.bin.index.json"
    listing.write_text(json.dumps({"metadata": {"total_size": 48}, "weight_map": files}, indent=2))
    for path in (listing, tmp_path / "pytorch_model.bin", tmp_path):
        assert_same(ckpt.load(path), dict.fromkeys(files, np.arange(3, dtype=np.int64)))
    torch.save({"c.w": torch.ones(1)}, tmp_path / files["b.w"])
    refuses(listing, errors.DataLossError, "'b.w', which its shards lack")
    (tmp_path / files["b.w"]).unlink()
    refuses(listing, errors.DataLossError, "00002-of-00002.bin is missing")


def variety(torch):
    """Random bits of every dtype, and views of a storage that is read in several parts."""
    torch.manual_seed(0)
    noise = torch.randint(256, (6, 32), dtype=torch.uint8)
    tensors = {name: noise.clone().view(getattr(torch, name)) for name in DTYPES.split()}
    large, waves = torch.randn(30, 300, 301), torch.randn(4, 3, dtype=torch.complex64)
    return tensors | {
        "bool": noise > 127,
        "large": large,
        "tied": large,
        "permuted": large.permute(2, 0, 1),
        "stepped": large[3::4, 7, 1::2],
        "expanded": large[0, 0].expand(5, 301),
        "windows": large[1, 1].unfold(0, 4, 2),
        "channels_last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "scalar": large[5, 5, 5],
        "empty": large[:, :0],
        "conjugate": waves.conj().T,
        "negative": waves.clone().conj().imag,
    }


def arrays(tensors):
    return {key: torch_as_array(tensor) for key, tensor in tensors.items()}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_every_dtype_and_view(tmp_path, torch, zipped, protocol):
    tensors, path = variety(torch), tmp_path / "m.pt"
    torch.save(tensors, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(ckpt.load(path), expected := arrays(tensors))
    if protocol == 2:
        assert_same(ckpt.load(path, mmap=True), expected)
        assert_same(ckpt.load(ckpt.convert(path, tmp_path / "m.npz")), expected)


@pytest.mark.parametrize("mmap", [False, True])
def test_pytorch_loads_what_is_written_with_its_ties(tmp_path, torch, mmap):
    torch.save(tensors := variety(torch), tmp_path / "theirs.pt")
    converted = ckpt.convert(tmp_path / "theirs.pt", tmp_path / "converted.pt")
    for path in converted, ckpt.save(tmp_path / "saved.pt", tensors):
        loaded = torch.load(path, weights_only=True, mmap=mmap)
        assert_same(arrays(loaded), arrays(tensors))
        assert loaded["tied"].data_ptr() == loaded["large"].data_ptr()
        assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())


def test_a_large_permuted_tensor_is_read_once(tmp_path, torch, monkeypatch):
    whole, sizes, read_into = torch.randn(250, 300, 400), [], FileSet.read_into
    torch.save(
        {"w": (permuted := whole.permute(2, 0, 1)), "part": permuted[1::9]}, tmp_path / "m.pt"
    )

    def counting(files, number, offset, buffer):
        sizes.append(len(buffer))
        return read_into(files, number, offset, buffer)

    monkeypatch.setattr(FileSet, "read_into", counting)
    path = ckpt.convert(tmp_path / "m.pt", tmp_path / "m.safetensors", durable=False)
    assert sum(sizes) < 2.1 * whole.nbytes  # once for each of the two
    assert_same(ckpt.load(path), arrays({"w": permuted, "part": permuted[1::9]}))


def test_settings_are_written_as_they_were(tmp_path, torch):
    saved = {
        "raw": [b"", b"\xff"],
        1: (None, True, 2j, -(1 << 100)),
        "é": {},
        "rates": [0.5] * 2000,
    }
    saved["milestones"] = collections.Counter({3: 1, 7: 2})
    torch.save(saved, tmp_path / "theirs.pt")
    converted = ckpt.convert(tmp_path / "theirs.pt", tmp_path / "converted.pt")
    for path in converted, ckpt.save(tmp_path / "saved.pt", saved):
        assert (loaded := torch.load(path, weights_only=True)) == saved
        assert (type(loaded["rates"]), type(loaded["milestones"])) == (list, collections.Counter)
        assert ckpt.load_tree(path) == saved
    assert ckpt.load(path).keys() == ckpt.load(ckpt.save(tmp_path / "bundle", saved)).keys()


@pytest.mark.parametrize("metadata", [None, {"a": "b"}])
def test_module_versions_survive(tmp_path, torch, metadata):
    state = model(torch).state_dict()
    for saved in state, {"model": state}:
        torch.save(saved, tmp_path / "in.pt")
        path = ckpt.save(tmp_path / "out.pt", ckpt.open(tmp_path / "in.pt"), metadata=metadata)
        loaded = torch.load(path, weights_only=True)
        assert loaded.get("model", loaded)._metadata == state._metadata


def test_a_file_without_crcs(tmp_path, torch):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False, "load.mmap": True}):
        torch.save({"w": torch.arange(3)}, tmp_path / "m.pt")
        report = ckpt.verify(tmp_path / "m.pt")
    assert report.ok and not report.checksummed


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_model_and_its_optimizer(tmp_path, torch, zipped):
    net = torch.nn.ModuleDict({"body": model(torch), "memory": torch.nn.LSTM(2, 2)})
    net["again"] = net["body"]
    net.register_buffer("cache", torch.ones(1), persistent=False)
    optimizer = torch.optim.Adam(net.parameters())
    net["body"](torch.randn(4, 3)).sum().backward()
    optimizer.step()
    saved = {"net": net, "optimizer": optimizer}
    torch.save(saved, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    tree = ckpt.load_tree(tmp_path / "m.pt")
    assert list(tree["net"]) == list(net.state_dict())
    assert_same(tree["net"], arrays(net.state_dict()))
    assert_same(tree["optimizer"]["state"][1], arrays(optimizer.state_dict()["state"][1]))


@pytest.mark.filterwarnings("ignore")  # TorchScript is deprecated
def test_torchscript(tmp_path, torch):
    net = model(torch).eval()
    (script := torch.jit.script(net)).save(tmp_path / "m.jit")
    assert_same(ckpt.load(tmp_path / "m.jit"), arrays(net.state_dict()))
    torch.jit.freeze(script, optimize_numerics=False).save(tmp_path / "frozen.jit")
    constants = ckpt.load(tmp_path / "frozen.jit")
    assert_same(constants["CONSTANTS.c0"], torch_as_array(net[0].weight))


class Output(dict):
    pass


def test_tensors_of_other_kinds(tmp_path, torch):
    grid = torch.tensor([[0.0, 1.5], [2.0, 0.0]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # one is deprecated, and another in beta
        saved = {
            "quantized": torch.quantize_per_tensor(grid, 0.5, 3, torch.qint8),
            "coo": grid.to_sparse(),
            "csr": grid.to_sparse_csr(),
            "meta": grid.to("meta"),
            "packed": torch.zeros(2, dtype=torch.float4_e2m1fn_x2),
            "noted": grid.clone(),
            "output": Output(loss=1),
            "device": torch.device("cuda:1"),
        }
        saved["noted"].note, saved["output"].extra = "an attribute", grid
        torch.save(saved, tmp_path / "m.pt")
    refuses(tmp_path / "m.pt", errors.UnimplementedError, "'meta'.*no values")
    tree = ckpt.load_tree(ckpt.open(tmp_path / "m.pt", exclude=["meta", "packed"]))
    assert_same(tree["quantized"].pop("values"), np.int8([[3, 6], [7, 3]]))
    assert (tree["quantized"], tree["device"]) == ({"scale": 0.5, "zero_point": 3}, "cuda:1")
    assert_same(tree["coo"]["indices"], np.int64([[0, 1], [1, 0]]))
    assert (tree["csr"]["values"].tolist(), tree["csr"]["shape"]) == ([1.5, 2], (2, 2))
    assert_same(tree["noted"], grid.numpy())
    assert_same(tree["output"], {"loss": 1, "extra": grid.numpy()})


@pytest.mark.long
def test_pytorch_loads_a_tensor_of_over_four_gigabytes(tmp_path, torch):
    saved = {"large": np.broadcast_to(np.float32(2), (1100, 1 << 20)), "after": np.arange(3)}
    loaded = torch.load(ckpt.save(tmp_path / "m.pt", saved), weights_only=True, mmap=True)
    assert (loaded["large"][-1, -1], loaded["after"].tolist()) == (2, [0, 1, 2])
    assert ckpt.verify(tmp_path / "m.pt").ok
