"""Folders that torch.distributed.checkpoint writes."""

import pytest

import ckpt
from ckpt import errors
from tests.distributed.launching import torchrun
from tests.formats.support import refuses
from tests.formats.test_pytorch import arrays, variety
from tests.support import assert_same, assert_same_tree

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:.*single process")]


@pytest.fixture(scope="module")
def dcp(torch):
    return pytest.importorskip("torch.distributed.checkpoint")


@pytest.fixture(scope="module")
def jobs(torch, tmp_path_factory):
    run = torchrun(3, "-m", "tests.formats.dcp_ranks", folder := tmp_path_factory.mktemp("jobs"))
    assert run.returncode == 0, run.stderr
    return folder


@pytest.mark.parametrize("name", ["dcp", "by_rank"])
def test_the_keys_and_values_are_those_of_torch_save(jobs, name):
    assert_same(ckpt.load(jobs / name), ckpt.load(jobs / "saved.pt"))
    assert_same_tree(*(ckpt.load_tree(jobs / each)["optimizer"] for each in (name, "saved.pt")))
    with ckpt.open(jobs / name) as checkpoint:
        assert [box.shape[0] for box in checkpoint.info("model/0.weight").slices] == [167, 167, 166]
        assert len(checkpoint.info("model/2.weight").slices) == 2


def test_an_fsdp2_job_resumes_with_another_world_size(jobs, torch):
    assert_same(ckpt.load(jobs / "restored.pt"), ckpt.load(jobs / "saved.pt"))
    resumed, expected = (torch.load(jobs / f"{name}.pt") for name in ("resumed", "uninterrupted"))
    assert resumed["optimizer"].pop("param_groups") == expected["optimizer"].pop("param_groups")
    torch.testing.assert_close(resumed, expected)  # a mean over two ranks rounds differently


@pytest.mark.parametrize("variant", ["plain", "a file each", "zstd"])
def test_every_dtype_and_view(tmp_path, torch, dcp, variant):
    from torch.distributed.checkpoint._extension import ZStandard

    options = {
        "a file each": {"single_file_per_rank": False},
        "zstd": {"_extensions": [ZStandard()]},
    }
    tensors = variety(torch) | {f"small.{n}": torch.randn(3) for n in range(100)}
    writer = dcp.FileSystemWriter(tmp_path, sync_files=False, **options.get(variant, {}))
    dcp.save({"tensors": tensors, "rates": [0.5, None]}, storage_writer=writer)
    tree = ckpt.load_tree(tmp_path)
    assert_same(tree["tensors"], arrays(tensors))
    assert tree["rates"] == [0.5, None]
    assert ckpt.verify(tmp_path).checksummed


def test_lists_and_tensors_within_values(tmp_path, torch, dcp):
    saved = {"layers": [{"w": torch.ones(2)}, 3], "pair": (torch.arange(3), "a"), "a.b": {"c": 1}}
    dcp.save(saved, checkpoint_id=tmp_path / "dcp")
    torch.save(saved, tmp_path / "m.pt")
    assert_same_tree(ckpt.load_tree(tmp_path / "dcp"), ckpt.load_tree(tmp_path / "m.pt"))


def test_each_of_many_like_chunks_is_checked(tmp_path, torch, dcp):
    dcp.save(saved := {str(n): torch.randn(8) for n in range(100)}, checkpoint_id=tmp_path)
    data = bytearray((file := tmp_path / "__0_0.distcp").read_bytes())
    data[data.index(saved["70"].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    refuses(tmp_path, errors.DataLossError, "'70'.*checksum")


def test_a_folder_without_crcs(tmp_path, torch, dcp):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        dcp.save({"a": torch.ones(2), "b": torch.ones(2)}, checkpoint_id=tmp_path)
    report = ckpt.verify(tmp_path)
    assert report.ok and not report.checksummed
