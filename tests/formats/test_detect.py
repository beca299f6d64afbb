import bz2
import gzip
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pytest

import ckpt
from ckpt import errors
from ckpt.formats.common.probe import Probe
from ckpt.formats.finding.identify import identify
from ckpt.formats.finding.steps import steps_in
from ckpt.fs.resolving.resolve import resolve
from ckpt.storage.versioned_files import VersionedFile
from tests.formats.support import refuses
from tests.robustness.forging import field, written
from tests.support import FIXTURES, Store

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00ff\nsize 12\n"


def save(path, step, **options):
    ckpt.save(path, {"step": np.array(step), "w": np.ones(4)}, durable=False, **options)


def step_at(path, **options):
    return int(ckpt.load(path, **options)["step"])


def write_state(folder, latest, name="checkpoint"):
    (folder / name).write_text(f'model_checkpoint_path: "{latest}"\n')


@pytest.fixture
def run(tmp_path):
    """A training folder whose latest step is not its highest."""
    for step in (9, 10, 11):
        save(tmp_path / f"run/m.ckpt-{step}", step)
    write_state(tmp_path / "run", "m.ckpt-10")
    return tmp_path / "run"


@pytest.mark.parametrize("ending", ["", ".index", ".data-00000-of-00001", ".meta"])
def test_any_file_of_a_bundle_opens_it(run, ending):
    (run / "m.ckpt-9.meta").write_bytes(b"\n\x02graph")
    assert step_at(run / f"m.ckpt-9{ending}") == 9


@pytest.mark.parametrize("ending", ["", "/", "/.", "/checkpoint"])
def test_a_folder_follows_its_state_file(run, ending):
    assert step_at(f"{run}{ending}") == 10


def test_a_state_file_that_a_browser_renamed(run):
    (run / "checkpoint").rename(run / "checkpoint.txt")
    assert step_at(run) == step_at(run / "checkpoint.txt") == 10


def test_a_prefix_named_checkpoint_beats_the_state_file(run):
    save(run / "checkpoint", 1)
    assert (step_at(run / "checkpoint"), step_at(run)) == (1, 10)


@pytest.mark.parametrize("ending", ["", "saved_model.pb", "variables", "variables/variables"])
def test_a_saved_model(tmp_path, ending):
    save(tmp_path / "variables/variables", 3)
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    assert step_at(tmp_path / ending) == 3


def test_a_saved_model_without_variables(tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    refuses(tmp_path, errors.PathNotFoundError, "SavedModel without.*variables.index")


@pytest.mark.parametrize(
    "form", ["m.ckpt-{}", "epoch_{}.h5", "{}.npz", "step-{}/model.safetensors", "net50_v2.1-{}-x"]
)
def test_without_a_state_file_the_highest_number_wins(tmp_path, form):
    for step in (0, 999, 1000):
        save(tmp_path / form.format(step), step)
    (tmp_path / "README.md").write_text("notes")
    assert step_at(tmp_path) == 1000
    steps = steps_in(resolve(tmp_path))
    assert [step for step, _ in steps] == [step_at(at.path) for _, at in steps] == [0, 999, 1000]


def test_a_folder_with_one_checkpoint(tmp_path):
    save(tmp_path / "model.safetensors", 4, max_shard_size=8)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "._model.index").write_bytes(b"\0\5\26\7")
    assert step_at(tmp_path) == 4


@pytest.mark.parametrize("names", [("a-1", "b-2"), ("best", "m-2"), ("loss-0.5", "loss-0.62")])
def test_unrelated_checkpoints_are_listed(tmp_path, names):
    for name in names:
        save(tmp_path / name, 0)
    refuses(tmp_path, errors.FailedPreconditionError, f"{names[0]}.*{names[1]}")


def test_the_state_file_tells_which_run_has_the_steps(run):
    save(run / "best-3", 3)
    assert [step for step, _ in steps_in(resolve(run))] == [9, 10, 11]
    assert steps_in(resolve(run / "best-3")) == []


def test_an_unfinished_tensorflow_save_is_not_a_checkpoint(tmp_path):
    save(tmp_path / "ckpt-1_temp/part-00000-of-00002", 1)
    refuses(tmp_path, errors.PathNotFoundError, "no checkpoint in")


@pytest.mark.parametrize(
    "named", ["/gone/run/m.ckpt-9", r"C:\\Users\\me\\run\\m.ckpt-9", "run/m.ckpt-9", "./m.ckpt-9"]
)
def test_a_moved_folder(run, named):
    write_state(run, named)
    assert step_at(run) == 9


def test_a_copied_folder_is_read_and_not_its_original(run, tmp_path):
    write_state(run, run / "m.ckpt-10")
    copy = shutil.copytree(run, tmp_path / "copy")
    save(run / "m.ckpt-10", -1)
    assert step_at(copy) == 10
    (copy / "m.ckpt-10.index").unlink()
    refuses(copy, errors.DataLossError, "m.ckpt-10")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_state_file_saved_by_an_editor(run, encoding):
    save(run / "é-1", 1)
    text = '# mine\r\nmodel_checkpoint_path: "\\303\\251-1"\r\n'
    (run / "checkpoint").write_bytes(text.encode(encoding))
    assert step_at(run) == step_at(run / "checkpoint") == 1


def test_a_state_file_that_names_a_missing_step(run):
    write_state(run, "m.ckpt-12")
    refuses(run, errors.DataLossError, "'m.ckpt-12'.*missing.*'m.ckpt-11'")


@pytest.mark.parametrize("named", [".", "checkpoint"])
def test_a_state_file_that_names_itself(run, named):
    write_state(run, named)
    refuses(run, ckpt.Error, "name the checkpoint itself|missing")


@pytest.mark.parametrize("name", ["r[1]", "a b", "#1", "why?", "100%25", "a::b", "模型", "*"])
def test_local_names_are_literal(tmp_path, name):
    save(tmp_path / name / "ckpt-3", 3)
    assert step_at(tmp_path / name / "ckpt-3") == step_at(tmp_path / name) == 3


def test_home_and_file_urls(run, monkeypatch):
    monkeypatch.setenv("HOME", str(run.parent))
    assert step_at("~/run") == step_at(run.as_uri()) == 10


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("top_folder", [True, False])
def test_an_archive_opens_in_place(run, tmp_path, kind, top_folder):
    root, base = (tmp_path, "run") if top_folder else (run, None)
    assert step_at(shutil.make_archive(str(tmp_path / "packed"), kind, root, base)) == 10


def test_an_archive_of_other_things(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("photo.jpg", "x")
    refuses(tmp_path / "a.zip", errors.PathNotFoundError, "photo.jpg")
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(FIXTURES / "v1/single", "single")
    (tmp_path / "a.tgz").write_bytes((tmp_path / "a.tgz").read_bytes()[:200])
    refuses(tmp_path / "a.tgz", ckpt.Error, "a.tgz")


@pytest.mark.parametrize("name", ["MODEL.H5", "model.bin", "checkpoint", "m.index", "m.npz"])
def test_content_decides_and_not_the_name(tmp_path, suffix, name):
    save(tmp_path / f"m{suffix}", 5)
    (tmp_path / f"m{suffix}").rename(tmp_path / name)
    if name == "m.index":  # that name is a bundle's, whatever it holds
        refuses(tmp_path / name, errors.DataLossError, "m.index")
    else:
        assert step_at(tmp_path / name) == step_at(tmp_path) == 5


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ('{"weight_map": {"/layers/a/vars": "m_00000.weights.h5"}}', "keras"),
        ('{"weight_map": {"/layers/a/vars": ["m_00000.weights.h5"]}}', "keras"),
        ('{"weight_map": {"a": "m-00001-of-00001.safetensors"}}', "safetensors"),
    ],
)
def test_a_renamed_list_of_shards(tmp_path, text, kind):
    (tmp_path / "list (1).json").write_text(text)
    assert identify(Probe(VersionedFile(resolve(tmp_path / "list (1).json")))).name == kind


def test_a_list_of_shards_that_is_not_json(tmp_path):
    (tmp_path / "m.safetensors.index.json").write_text("// mine\n{}")
    refuses(tmp_path, errors.DataLossError, "not a usable list of shards.*line 1")


@pytest.mark.parametrize("name", ["model.safetensors", "model.ckpt", "model.index"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS, "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"", "empty"),
        (bytes(20_000), "zeros"),
    ],
    ids=["lfs", "html", "empty", "zeros"],
)
def test_failed_downloads_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    refuses(tmp_path / name, errors.DataLossError, f"{name}.*{message}")
    refuses(tmp_path, errors.DataLossError, f"{name}.*{message}")


FOREIGN = {
    "graph as text": b'node {\n  name: "input"',
    "MXNet": struct.pack("<3Q", 0x112, 0, 1),
    "Caffe model": field(1, b"net") + field(100, field(1, b"fc") + field(2, b"Scale")),
    "Torch7": struct.pack("<3i", 4, 1, 3) + b"V 1",
    "Darknet": struct.pack("<3iqf", 0, 2, 5, 32013312, 1),
    "MATLAB 4": struct.pack("<5i", 0, 2, 2, 0, 2) + b"w\0",
    "netCDF": b"CDF\x01\0\0\0\0",
    "PyTorch Mobile": b"\x28\0\0\0PTMF",
    "lzma.*joblib": b"\x5d\0\0\x40\0" + b"\xff" * 8,
    "Core ML": field(1, 4) + field(2, field(1, field(1, b"image") + field(3, field(4, b"")))),
    "MindSpore": field(1, field(1, b"fc.weight") + field(2, field(1, 300) + field(2, b"Float32"))),
    "Paddle": bytes(16) + struct.pack("<i", 4) + field(1, 5) + field(2, 8),
    "TensorRT": struct.pack("<i", 2) + b"{}ftrt\0",
    "ncnn": b"7767517\n3 3\n",
    "OpenVINO": b'<?xml version="1.0"?>\n<net name="m" version="11">',
    "ExecuTorch": b"\x1c\0\0\0ET12",
    "GGML": struct.pack("<II", 0x67676A74, 3),
    "XGBoost": b"{L\0\0\0\0\0\0\0\x07learner{",
    "gzip, and is no tar": gzip.compress(b"\x93NUMPY" * 100),
    "bz2, and is no tar": bz2.compress(b"\x93NUMPY"),
}


@pytest.mark.parametrize("message", FOREIGN)
def test_other_formats_are_named(tmp_path, message):
    refuses(written(tmp_path / "model", FOREIGN[message]), errors.UnimplementedError, message)


def test_a_name_counts_only_where_the_content_tells_nothing(tmp_path):
    noise = bytes(range(1, 99))
    refuses(written(tmp_path / "m.t7", noise), errors.UnimplementedError, "named as a Lua Torch7")
    refuses(written(tmp_path / "m.bin", noise), errors.DataLossError, "no format that ckpt knows")
    (tmp_path / "m.xml").write_bytes(FOREIGN["OpenVINO"])
    refuses(tmp_path / "m.bin", errors.UnimplementedError, "OpenVINO")
    assert step_at(written(tmp_path / "m.weights", b"\x81\xa4step\x07")) == 7


def test_an_orbax_folder(tmp_path):
    (tmp_path / "100").mkdir()
    (tmp_path / "100/checkpoint").write_bytes(b"\x81\xa4step\x64")
    for folder in (tmp_path, tmp_path / "100"):
        assert ckpt.load_tree(folder) == {"step": 100}


def test_data_without_its_index(run):
    (run / "m.ckpt-9.index").unlink()
    for ending in ("", ".index", ".data-00000-of-00001"):
        refuses(run / f"m.ckpt-9{ending}", errors.PathNotFoundError, r"m.ckpt-9\.index is missing")


def test_a_wrong_name_shows_the_right_ones(run):
    refuses(run / "m.ckpt", errors.PathNotFoundError, "no checkpoint at.*'m.ckpt-11'")
    refuses(run / "no/such", errors.PathNotFoundError, "no checkpoint at")
    refuses(run / "checkpoint/below", errors.PathNotFoundError, "no checkpoint at")


def test_the_longest_name_a_file_can_have(tmp_path, suffix):
    path = tmp_path / suffix.rjust(255, "m")
    save(path, 2)
    assert step_at(path) == 2


@pytest.mark.parametrize("failure", [PermissionError(13, "denied"), ConnectionError("503")])
@pytest.mark.parametrize("name", ["run", "run/m-1", "run/m-1.index", "bare", "x/m.npz", "none"])
def test_a_failing_store_is_never_a_missing_checkpoint(failure, name):
    store = Store()
    for path in ("run/m-1", "bare/m-1", "x/m.npz"):
        save(f"{store.url}/{path}", 1)
    store.put("bucket/run/checkpoint", b'model_checkpoint_path: "m-1"')
    outcomes = set()
    for allowed in range(25):

        def fail(action, path, allowed=allowed):
            if store.requests > allowed:
                raise failure

        store.requests, store.before = 0, fail
        try:
            outcomes.add(step_at(f"{store.url}/{name}"))
        except (errors.PermissionDeniedError, errors.UnavailableError):
            outcomes.add("failed")
        except errors.PathNotFoundError:
            assert name == "none" and store.requests <= allowed
    assert "failed" in outcomes


def test_a_grant_for_one_file_is_enough():
    store = Store()
    save(f"{store.url}/m.safetensors", 7)

    def deny(action, path):
        if path != "bucket/m.safetensors":
            raise PermissionError(13, "denied")

    store.before = deny
    assert step_at(f"{store.url}/m.safetensors") == 7


def test_a_prefix_lists_in_few_requests_and_a_bucket_stays_in_itself():
    store = Store()
    save(f"{store.url}/m", 1)
    store.requests = 0
    assert len(ckpt.open(f"{store.url}/m")) == 2
    assert store.requests <= 4
    asked = []
    store.before = lambda action, path: asked.append(path)
    assert step_at(store.url) == 1
    assert {path.partition("/")[0] for path in asked} == {"bucket"}


@pytest.mark.heavy
def test_path_forms_on_s3(s3):
    for step in (9, 10):
        save(f"{s3.url}/run/m-{step}", step, storage_options=s3.options)
    for scheme, ending in [("s3a", "run"), ("S3", "run/"), ("s3", "run/m-10.index")]:
        url = f"{scheme}{s3.url.removeprefix('s3')}/{ending}"
        assert step_at(url, storage_options=s3.options) == 10
    with pytest.raises(errors.PathNotFoundError, match="m-10"):
        ckpt.open(f"{s3.url}/run/m-11", storage_options=s3.options)
