import json

import numpy as np
import pytest

import ckpt
from ckpt.frameworks.torch import DeviceTensor, torch_as_array
from tests.distributed.launching import torchrun
from tests.support import assert_same

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def launches(torch, server, tmp_path_factory):
    """Four ranks run their checks, and then three, of which one is killed in the end."""
    folder, s3 = tmp_path_factory.mktemp("ranks"), server("minio").folder()
    script = "-m", "tests.distributed.ranks", folder, s3.url, json.dumps(s3.options)
    return folder, {size: torchrun(size, *script) for size in (4, 3)}


@pytest.fixture
def expected(torch):
    from tests.distributed.ranks import reference

    return {f"model/{key}": torch_as_array(tensor) for key, tensor in reference().items()}


@pytest.mark.parametrize(
    ("size", "check"),
    [
        (4, "another_axis"),
        (4, "meshes_of_two_axes"),
        (4, "fsdp_over_tensor_parallel"),
        (4, "replicas_are_written_once_and_spread"),
        (4, "a_rank_reads_only_its_slices"),
        (4, "pipeline_stages"),
        (4, "a_subgroup"),
        (4, "an_error_on_one_rank_is_raised_on_all"),
        (4, "the_manager"),
        (4, "incremental_steps"),
        (4, "rot_under_one_rank_is_healed"),
        (4, "background_saves_beside_collectives"),
        (4, "a_background_save_of_a_subgroup"),
        (4, "skipping_and_replacing"),
        (4, "background_errors_reach_every_rank"),
        (4, "bad_and_incremental_steps_in_the_background"),
        (4, "a_signal_replaces_the_save_in_flight"),
        (4, "objects_under_ddp_and_fsdp"),
        (4, "optimizers_that_ranks_share_out"),
        (4, "values_per_rank"),
        (4, "a_call_by_one_rank_refuses_what_needs_all"),
        (4, "generators_that_the_first_rank_saved_alone_are_its_own"),
        (4, "a_staged_step_is_resumed_from"),
        (4, "a_partial_restore_passes_over_damage"),
        (4, "a_failure_in_a_rank_s_own_code_ends_the_restore"),
        (4, "a_bad_call_costs_no_save_in_flight"),
        (4, "unequal_replicas"),
        (3, "a_tie_on_one_rank_stops_all"),
        (4, "buffers_that_ddp_broadcasts"),
        (3, "objects_that_four_saved"),
        (3, "values_of_more_and_fewer_ranks"),
        (3, "what_four_saved"),
        (3, "another_parallelism"),
    ],
)
def test_ranks(launches, size, check):
    folder, runs = launches
    outcomes = [file.read_text() for file in sorted(folder.glob(f"outcome-{check}-*"))]
    assert outcomes == ["passed"] * size, "\n".join(outcomes) or runs[size].stderr


def test_a_killed_rank_leaves_the_previous_checkpoint(launches, expected):
    folder, runs = launches
    assert "SIGKILL" in runs[3].stderr
    assert_same(ckpt.load(folder / "rows", include="model/*"), expected)


def test_one_process_restores_what_four_saved(launches, torch, expected):
    from tests.distributed.ranks import reference

    state = {"model": reference(1), "plain": torch.zeros(5).long(), "step": 1, "note": ""}
    assert ckpt.distributed.torch.restore(launches[0] / "rows", state).ok
    assert_same({f"model/{k}": torch_as_array(v) for k, v in state["model"].items()}, expected)
    assert (state["step"], state["note"]) == (0, "run 0")


@pytest.mark.parametrize("name", ["rows", "grid"])
def test_tensorflow_reads_what_four_saved(launches, tf, expected, name):
    reader = tf.train.load_checkpoint(str(launches[0] / name))
    del expected["model/half"]  # a type whose slices it cannot join
    assert_same({key: reader.get_tensor(key) for key in expected}, expected)


def test_a_device_tensor_is_staged_in_bounded_chunks(torch, tmp_path):
    sizes = []

    class Watched(DeviceTensor):
        def borrow(self, region):
            sizes.append((values := super().borrow(region)).nbytes)
            return values

    tensor = torch.arange(10_000_000, dtype=torch.int32)
    ckpt.distributed.torch.save(tmp_path / "m", {"x": Watched(tensor)})
    assert (sum(sizes), max(sizes)) == (40_000_000, 16 << 20)
    assert_same(ckpt.load(tmp_path / "m")["x"], np.arange(10_000_000, dtype=np.int32))


def test_filters_may_be_generators(torch, tmp_path):
    path = ckpt.save(tmp_path / "model", {"a/old": np.ones(2), "b/old": np.ones(2)})
    state = {name: torch.zeros(2, dtype=torch.float64) for name in ["a/old", "a/new", "a/spare"]}
    report = ckpt.distributed.torch.restore(
        path, state, include=iter(["a/*"]), exclude=iter(["*/spare"]), strict=False
    )
    assert (report.restored, report.missing) == (("a/old",), ("a/new",))
    assert report.skipped == ("a/spare",)
