import numpy as np
import pytest

import ckpt
from ckpt.api.checkpoint import source_of
from ckpt.core import source as core_source
from ckpt.fs.resolving.resolve import options_for
from ckpt.tensorflow.object_graph import build_graph
from tests.edits.helpers import GRAPH, VALUE, flip
from tests.edits.test_keys import keys_in_graph
from tests.support import FIXTURES, assert_same

W = np.arange(12, dtype=np.float32).reshape(3, 4)
TF1 = {"w": W, "w/Adam": W + 20, "w/ExponentialMovingAverage": W + 40, "global_step": np.array(7)}
TF2 = {"net/w" + VALUE: W, "net/b" + VALUE: W[0] + 60, "optimizer/iter" + VALUE: np.array(7)}


@pytest.fixture
def tf1(tmp_path):
    ckpt.save(tmp_path / "in", TF1, metadata={"run": "a"})
    return tmp_path / "in"


@pytest.fixture
def tf2(tmp_path):
    ckpt.save(tmp_path / "in", TF2 | {GRAPH: build_graph(TF2)})
    return tmp_path / "in"


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def plan_of(src, dst, **edits):
    plans = []
    ckpt.convert(src, dst, on_plan=plans.append, **edits)
    return plans[0]


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.npz", "out.h5"])
def test_edits_in_every_format_and_in_place(tf1, name):
    out = ckpt.convert(tf1, tf1.parent / name)
    edits = {"use_ema": True, "strip_optimizer": True, "rename": {"w": "v"}, "cast": "bfloat16"}
    assert ckpt.convert(out, out, overwrite=True, transpose={"v": (1, 0)}, **edits) == out
    with ckpt.open(out) as c:
        assert (list(c), c.metadata, c.info("v").dtype) == (
            ["global_step", "v"],
            {"run": "a"},
            "bfloat16",
        )
        assert_same(c["v"].astype(np.float32), (W + 40).T)


def test_tied_weights_share_a_moving_average(tmp_path):
    tied = np.ones(400)
    state = {"emb": tied, "head": tied, "emb/ExponentialMovingAverage": tied * 2}
    out = ckpt.convert(ckpt.save(tmp_path / "m", state), tmp_path / "ema", use_ema=True)
    assert {key: w[0] for key, w in ckpt.load(out).items()} == {"emb": 2, "head": 2}
    assert [tensor.tied_to for tensor in ckpt.inspect(out).tensors] == [None, "emb"]


def test_stripping_keeps_moving_averages(tf1):
    out = ckpt.convert(tf1, tf1.parent / "out", strip_optimizer=True)
    assert set(TF1) - set(ckpt.open(out)) == {"w/Adam"}


def test_filters_come_before_renames_and_rules(tf1):
    edits = {"include": "w", "rename": {"w": "w/Adam", "w/Adam": "x"}, "partition": {"*": 3}}
    out = ckpt.convert(tf1, tf1.parent / "out", **edits)
    assert_same(ckpt.load(out), {"w/Adam": W})
    assert ckpt.open(ckpt.convert(out, out + "2", unpartition=True)).info("w/Adam").slices == ()


def test_a_dry_run_gives_the_plan_and_writes_nothing(tf1):
    before = files(tf1.parent)
    edits = {"strip_optimizer": True, "exclude": "*Average", "cast": "float16", "dry_run": True}
    plan = plan_of(tf1, tf1.parent / "new" / "out", rename=[("^w", "v")], **edits)
    assert plan.dropped == {
        "w/Adam": "optimizer state",
        "w/ExponentialMovingAverage": "not selected",
    }
    assert {t.key: t.source_key for t in plan.tensors} == {"v": "w", "global_step": "global_step"}
    assert (plan.source_bytes, plan.nbytes, plan.bytes_saved) == (152, 32, 120)
    assert files(tf1.parent) == before


@pytest.mark.parametrize(
    ("name", "edits", "message"),
    [
        ("in", {"overwrite": False}, "--force"),
        ("in", {"overwrite": False, "dry_run": True}, "--force"),
        ("in", {"rename": [("/.*", "")]}, "collide"),
        ("in", {"exclude": "*"}, "every tensor is left out"),
        ("in", {"include": "global_stpe"}, "did you mean 'global_step'"),
        ("in", {"cast": "float4_e2m1fn"}, "overflow"),
        ("out.npz", {"partition": {"w": 2}}, "only a bundle"),
        ("out.npz", {"max_shard_size": 10, "dry_run": True}, "one file"),
    ],
)
def test_a_refusal_changes_nothing(tf1, name, edits, message):
    before = files(tf1.parent)
    with pytest.raises(ckpt.Error, match=message):
        ckpt.convert(tf1, tf1.parent / name, **{"overwrite": True} | edits)
    assert files(tf1.parent) == before


def test_use_ema_without_any(tf2):
    with pytest.raises(ckpt.NotFoundError, match="no moving averages"):
        ckpt.convert(tf2, tf2.parent / "out", use_ema=True)


def test_include_keeps_the_graph_unless_it_is_excluded(tf2):
    out = ckpt.convert(tf2, tf2.parent / "out", include="net/w")
    assert keys_in_graph(ckpt.open(out)) == {"net/w" + VALUE}
    bare = ckpt.convert(tf2, out + "2", include="net/w", exclude=GRAPH, format="bundle")
    assert GRAPH not in ckpt.open(bare)


@pytest.mark.filterwarnings("error")
def test_the_graph_is_lost_only_on_request(tf2):
    before = files(tf2.parent)
    with pytest.raises(ckpt.InvalidArgumentError, match=r"cost the object graph.*--strip-suffixes"):
        ckpt.convert(tf2, tf2, rename=[("/", ".")], overwrite=True)
    assert files(tf2.parent) == before
    out = ckpt.convert(tf2, tf2.parent / "out", strip_suffixes=True, rename=[("/", ".")])
    assert list(ckpt.open(out)) == ["net.b", "net.w", "optimizer.iter"]


def test_new_names_are_exact_outside_a_bundle(tf2):
    out = ckpt.convert(tf2, tf2.parent / "o.npz", include="net/w", rename={"net/w": "fc.weight"})
    assert_same(ckpt.load(out), {"fc.weight": W})


def test_what_the_format_cannot_hold(tmp_path):
    src = ckpt.save(tmp_path / "in", {"w": W, "a": np.array([b"x"]), "b": np.array(b"y")})
    with pytest.raises(ckpt.InvalidArgumentError, match=r"(?s)'a'.*'b'.*--skip-unsupported"):
        ckpt.convert(src, tmp_path / "o.safetensors", dry_run=True)
    plan = plan_of(src, tmp_path / "o.safetensors", skip_unsupported=True)
    assert (sorted(plan.dropped), list(ckpt.open(plan.destination))) == (["a", "b"], ["w"])


def test_a_cast_of_slices_is_refused_if_tensorflow_can_no_longer_join_them(tf1):
    cut = ckpt.convert(tf1, tf1.parent / "cut", partition={"w": 2})
    with pytest.raises(ckpt.InvalidArgumentError, match=r"slices of float16.*--unpartition"):
        ckpt.convert(cut, tf1.parent / "out", cast="float16")
    whole = ckpt.convert(cut, tf1.parent / "out", cast="float16", unpartition=True)
    with pytest.warns(UserWarning, match="cannot join slices of float16"):
        kept = ckpt.convert(cut, tf1.parent / "kept", cast="float16", format="bundle")
    assert [len(ckpt.open(each).info("w").slices) for each in (whole, kept)] == [0, 2]


def test_the_plan_for_keras_lists_only_what_is_written(tmp_path):
    src = FIXTURES / "keras" / "keras2_tf"
    plan = plan_of(src, tmp_path / "m.h5", format="keras", strip_optimizer=True)
    assert len(plan.tensors) == len(ckpt.open(plan.destination)) > 0
    assert plan.dropped[GRAPH] == "not a weight of the model"


def test_salvage(tf2):
    flip(tf2, (W[0] + 60).tobytes())
    with pytest.raises(ckpt.DataLossError):
        ckpt.convert(tf2, tf2.parent / "out")
    with pytest.warns(UserWarning, match="lost 'net/b"):
        plan = plan_of(tf2, tf2.parent / "out", salvage=True)
    assert list(plan.lost) == ["net/b" + VALUE]
    saved = ckpt.open(plan.destination)
    assert keys_in_graph(saved) == set(TF2) - set(plan.lost)
    assert_same(saved["net/w"], W)


def test_a_salvage_of_nothing_is_a_failure(tf1):
    (tf1.parent / "in.data-00000-of-00001").unlink()
    with pytest.raises(ckpt.DataLossError, match="no tensor is intact"):
        ckpt.convert(tf1, tf1, salvage=True, overwrite=True)


def test_an_open_source_stays_open_and_progress_is_told(tf1):
    seen = []
    with ckpt.open(tf1) as c:
        ckpt.convert(c, tf1.parent / "out", progress=lambda *pair: seen.append(pair))
        assert_same(c["w"], W)
    assert (seen[0], seen[-1]) == ((0, 152), (152, 152))


@pytest.mark.parametrize(
    ("src", "dst", "shared"),
    [("s3://a/m", "S3://b/m", True), ("m", "s3://b/m", True), ("s3://a/m", "gs://b/m", False)],
)
def test_storage_options_do_not_cross_to_another_kind_of_store(src, dst, shared):
    assert options_for(dst, None, src, {"key": 1}) == ({"key": 1} if shared else None)
    assert options_for(dst, {}, src, {"key": 1}) == {}


def test_a_stream_that_reads_ahead_leaves_each_tensor_its_own_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(core_source, "CHUNK_BYTES", 64)
    tensors = {key: np.arange(100, dtype="f4") + at for at, key in enumerate("abc")}
    path = ckpt.save(tmp_path / "m", tensors)
    with open(f"{path}.data-00000-of-00001", "r+b") as file:
        file.seek(400)
        file.write(b"\xff")
    with ckpt.open(path) as opened:
        passes = {key: chunks for key, _, chunks in core_source.stream(source_of(opened), None, 64)}
        with pytest.raises(ckpt.DataLossError, match="'b'"):
            list(passes["b"])
        for key in "ca":
            assert np.array_equal(np.concatenate([each for _, each in passes[key]]), tensors[key])
