"""The folders of the large trainers: their parts, their pointers, and all that is refused."""

import itertools
import json
import math
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt.core.geometry import boxes_between, index_of, region_of
from fixtures.trainer_values import MEGATRON, TRAINERS, gathered, weights
from tests.formats.support import refuses
from tests.support import FIXTURES, assert_same

OPTIM = "global_step2/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL = "global_step2/zero_pp_rank_{}_mp_rank_00_model_states.pt"
RANK = "model_world_size_2_rank_{}.pt"
SHARD = "shard-0000{}-model-00001-of-00001.safetensors"


@pytest.fixture
def copy(tmp_path):
    return lambda case, name=None: shutil.copytree(TRAINERS / case, tmp_path / (name or case))


def zero_3(folder, whole, ranks, steps=None):
    """Laid out as DeepSpeed does, for the cases that no small job makes."""
    share = math.ceil(whole.size / ranks)
    vectors = np.resize(whole, (ranks, share))
    for rank, step in enumerate(steps or [1] * ranks):
        inner = {"state": {0: {"step": step}}, "param_groups": [{"params": [0]}]}
        state = {"partition_count": ranks, "fp32_flat_groups": [vectors[rank]]}
        state = {"optimizer_state_dict": state | {"optimizer_state_dict": inner}}
        ckpt.save(folder / OPTIM.format(rank), state, durable=False)
    module = dict.fromkeys(["w", "lost"], np.zeros(0, "f4")) | {"lost": np.zeros(0, "f2")}
    model = {"module": module, "param_shapes": [{"w": whole.shape}]}
    ckpt.save(folder / MODEL.format(0), model, durable=False)
    return folder / "global_step2"


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_any_stretch_of_a_tensor_is_a_few_boxes(shape, data):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    first, stop = sorted(data.draw(st.integers(0, numbers.size)) for _ in range(2))
    boxes = list(boxes_between(first, stop, tuple(shape)))
    found = [number for box in boxes for number in numbers[index_of(region_of(box))].flat]
    assert found == list(range(first, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@pytest.mark.parametrize("case", ["zero2", "mixed3", "fsdp2"])
def test_the_parts_have_the_whole_moments(case):
    expected, found = gathered(case), ckpt.load(TRAINERS / case, parts=True)
    assert_same({key: found[key] for key in expected}, expected)
    with ckpt.open(TRAINERS / case, parts=True) as whole:
        assert_same(dict(pickle.loads(pickle.dumps(whole))), found)


@pytest.mark.parametrize("case", ["zero2", "mixed3", "fsdp2"])
def test_only_weights_are_tied(case):
    """Steps that shared a tensor would each count for all the parameters."""
    with ckpt.open(TRAINERS / case, parts=True) as whole:
        ties = whole._source.ties()
    assert {key for key in ties if not key.startswith("engine")} == {
        "model/head.weight",
        "model/again.weight",
        "model/again.bias",
    }


def test_the_optimizer_and_the_engine_open_by_themselves():
    optimizer = ckpt.load_tree(TRAINERS / "mixed3/global_step2/optimizer")
    decayed, plain = optimizer["param_groups"]
    assert decayed["params"] == ["embed.weight", "mix.weight", "gate.weight"]
    assert (plain["params"], plain["weight_decay"]) == (["scale", "mix.bias", "gate.bias"], 0)
    assert {float(slots["step"]) for slots in optimizer["state"].values()} == {2}
    engine = ckpt.load_tree(TRAINERS / "mixed3/global_step2/engine")
    assert (engine["global_steps"], engine["note"].tolist()) == (2, [0, 1, 2])


def test_a_state_named_like_the_parts_gets_them():
    state = {"model": {key: np.zeros_like(value) for key, value in weights("zero2").items()}}
    ckpt.restore(TRAINERS / "zero2", state)
    assert_same(state["model"], weights("zero2"))


def test_a_model_that_has_such_keys_itself_is_not_taken_for_a_part(tmp_path):
    ckpt.save(tmp_path / "model.safetensors", {"model": {"w": np.ones(2)}})
    (tmp_path / "config.json").write_text("{}")
    ckpt.restore(tmp_path, state := {"model": {"w": np.zeros(2)}})
    assert state["model"]["w"].tolist() == [1, 1]


def test_what_differs_between_ranks_is_kept_for_each():
    state = ckpt.load_tree(TRAINERS / "fsdp2/extra_state_world_size_2_rank_*.pt")
    assert state["epoch"] == 3
    assert {rank: rng.tolist() for rank, rng in state["rng"].items()} == {
        "rank_0": [0],
        "rank_1": [1],
    }


def test_ranks_count_by_number_and_a_parameter_without_values_is_not_empty(tmp_path):
    step = zero_3(tmp_path, whole := np.arange(105, dtype="f4").reshape(3, 5, 7), ranks=11)
    assert_same(ckpt.load(step, exclude="lost"), {"w": whole})
    refuses(step, ckpt.UnimplementedError, "'lost': ZeRO 3 has stored no values")


def test_the_ranks_of_two_saves_are_refused(tmp_path):
    step = zero_3(tmp_path, np.ones(6, "f4"), ranks=3, steps=[5, 5, 4])
    refuses(step, ckpt.DataLossError, "different saves: .* counts of steps")
    zero_3(tmp_path, np.ones(6, "f4"), ranks=2)
    refuses(step, ckpt.DataLossError, "different saves: 3 files")


@pytest.mark.parametrize(
    ("case", "file"),
    [
        ("mixed3", MODEL.format(0)),
        ("mixed3", OPTIM.format(0)),
        ("zero2", OPTIM.format(1).replace("bf16_", "")),
        ("fsdp2", RANK.format(0)),
        ("fsdp1", RANK.format(1)),
        ("shards", SHARD.format(1)),
        ("shards", SHARD.format(2)),
    ],
)
def test_one_file_is_only_a_part_and_so_are_the_others(copy, tmp_path, case, file):
    with pytest.raises(ckpt.FailedPreconditionError, match=r"only .*part"):
        ckpt.convert((folder := copy(case)) / file, tmp_path / "out.safetensors")
    (folder / file).unlink()
    refuses(folder, ckpt.DataLossError, "only a part|without its")
    assert not ckpt.verify(folder).ok


def test_a_config_shows_that_the_last_shards_are_missing(tmp_path):
    def write(rank):
        offsets = json.dumps({"wte.weight": {"saved_offsets": [2 * rank, 0]}})
        piece = {"wte.weight": np.full((2, 3), rank)}
        metadata = {"DCP_SHARDING_INFO": offsets}
        ckpt.save(tmp_path / "new.safetensors", piece, metadata=metadata)
        (tmp_path / "new.safetensors").rename(tmp_path / SHARD.format(rank + 1))

    (tmp_path / "config.json").write_text('{"vocab_size": 6}')
    for rank in range(2):
        write(rank)
        refuses(tmp_path, ckpt.DataLossError, "lacks some of the config's 6 rows")
    write(2)
    assert ckpt.load(tmp_path)["wte.weight"][:, 0].tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("lost", [["2-model-00001", "2-model-00002"], ["3-model-00002"]])
def test_a_hole_among_the_shards_is_seen_where_the_pieces_show_none(tmp_path, lost):
    for rank, place in itertools.product(range(3), (1, 2)):
        key, row = f"w{place}", rank if len(lost) == 1 else [0, 1, 0][rank]
        offsets = json.dumps({(key := key + "x" * (row != rank)): {"saved_offsets": [row]}})
        name = f"shard-0000{rank + 1}-model-0000{place}-of-00002.safetensors"
        ckpt.save(tmp_path / name, {key: np.ones(1)}, metadata={"DCP_SHARDING_INFO": offsets})
    assert len(ckpt.load(tmp_path)["w2"]) > 1
    for name in lost:
        (tmp_path / f"shard-0000{name}-of-00002.safetensors").unlink()
    refuses(tmp_path, ckpt.DataLossError, "only a part")


def test_steps_that_have_lost_all_their_weights_are_damaged(copy):
    (folder := copy("zero2") / "zero_to_fp32.py").touch()
    for file in folder.parent.glob("*/*optim_states.pt"):
        file.unlink()
    refuses(folder.parent, ckpt.DataLossError, "without its files .*optim_states")
    for file in (folder := copy("megatron")).glob("*/*"):
        if file.name != "common.pt":
            file.unlink()
    refuses(folder, ckpt.DataLossError, "Megatron without its hidden file")


def test_accelerates_several_models_and_verls_two_saves(copy, tmp_path):
    for case, tag in ("zero2", "pytorch_model"), ("mixed3", "pytorch_model_1"):
        copy(f"{case}/global_step2", f"state/{tag}")
    (tmp_path / "state/latest").write_text("pytorch_model_1")
    ckpt.save(tmp_path / "state/random_states_0.pkl", {"step": 0}, format="torch")
    both = ckpt.load_tree(tmp_path / "state")
    assert_same(both["model"], weights("zero2"))
    assert_same(both["model_1"], weights("mixed3"))
    shutil.copy((actor := copy("fsdp2")) / RANK.format(0), actor / "model_world_size_1_rank_0.pt")
    refuses(actor, ckpt.FailedPreconditionError, "two saves; add 'model_world_size_1")


def test_empty_weights_are_refused_and_serve_as_a_template(copy, tmp_path):
    folder, expected = copy("zero2"), weights("zero2")
    (folder / "config.json").write_text("{}")
    ckpt.convert(folder, f"{tmp_path}/own/", strip_optimizer=True, parts=True)
    empty = {key: value if key == "seen" else np.zeros(0, "f4") for key, value in expected.items()}
    ckpt.save(folder / "model.safetensors", empty)
    for job in ckpt.convert, lambda path, out: ckpt.average([path, path], out):
        with pytest.raises(ckpt.FailedPreconditionError, match="saved empty"):
            job(folder, tmp_path / "out.safetensors")
    with pytest.raises(ckpt.FailedPreconditionError, match="saved empty"):
        ckpt.convert(folder, f"{tmp_path}/out/", parts=True, strip_optimizer=True)
    ckpt.convert(folder / "global_step2", f"{tmp_path}/like/", like=folder)
    for name in "own", "like":
        assert_same(ckpt.load(tmp_path / name / "model.safetensors"), expected)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("zero_pp_rank_0_mp_rank_01_optim_states.pt", "tensor or pipeline parallelism"),
        ("layer_01-model_states.pt", "pipeline parallelism"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "a mixture of experts"),
        ("offloaded_tensors", "offloaded to NVMe"),
    ],
)
def test_other_layouts_are_refused_by_name(copy, name, layout):
    ((folder := copy("zero2")) / "global_step2" / name).touch()
    refuses(folder, ckpt.UnimplementedError, layout)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_latest_is_obeyed(copy, encoding):
    folder = copy("zero2")
    copy("mixed3/global_step2", "zero2/global_step9")
    (folder / "latest").write_text("global_step2\r\n", encoding)
    assert_same(ckpt.load(folder), weights("zero2"))
    assert ckpt.verify(folder).steps == (2, 9)
    (folder / "latest").write_text("global_step5", encoding)
    refuses(folder, ckpt.DataLossError, "'global_step5' .* missing.* has 'global_step9'")


def test_megatrons_pointer_and_its_common_values(copy):
    folder = copy("megatron")
    copy("distcp", "megatron/iter_0000009")
    assert_same(ckpt.load(folder), MEGATRON)
    assert ckpt.load(folder, parts=True)["common/iteration"] == 2
    with pytest.raises(ckpt.InvalidArgumentError, match="names a folder"):
        ckpt.convert(folder, f"{folder}-copy/")  # which would lack those values
    (folder / "iter_0000002").rename(folder / "release")
    refuses(folder, ckpt.DataLossError, "names '2' as the latest step")
    (folder / "latest_checkpointed_iteration.txt").write_text("release\n")
    assert_same(ckpt.load(folder), MEGATRON)


def test_a_run_of_verl_means_the_actor_of_its_latest_step(copy, tmp_path):
    for step, role in ((step, role) for step in (2, 3) for role in ("actor", "critic")):
        copy("fsdp2" if (step, role) == (2, "actor") else "fsdp1", f"global_step_{step}/{role}")
        ckpt.save(tmp_path / f"global_step_{step}/data.pt", {"seen": step})
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2")
    assert_same(ckpt.load(tmp_path), weights("fsdp2"))
    report = ckpt.verify(tmp_path)
    assert report.ok and {*report.parts} == {"model", "optimizer", "extra_state", "critic", "data"}


def test_sets_under_other_names_are_steps_or_go_by_a_pattern(tmp_path):
    for rank in 0, 1:
        for case, name in {"fsdp1": "step9_rank{}.pt", "fsdp2": "step10_rank{}.pt"}.items():
            shutil.copy(TRAINERS / case / RANK.format(rank), tmp_path / name.format(rank))
    assert_same(ckpt.load(tmp_path), weights("fsdp2"))
    assert_same(ckpt.load(tmp_path / "step9_rank*.pt"), weights("fsdp1"))
    assert ckpt.verify(tmp_path).steps == (9, 10)
    with ckpt.join([tmp_path / f"step9_rank{rank}.pt" for rank in (1, 0)]) as joined:
        assert_same(dict(joined), weights("fsdp1"))


@pytest.mark.parametrize("version", ["2.6", "2.10"])
def test_the_meshes_of_older_pytorch(version):
    whole = np.arange(35, dtype="f4").reshape(7, 5)
    assert_same(ckpt.load(FIXTURES / "dtensors" / version), {"grid": whole, "line": whole})


@pytest.mark.parametrize(("case", "file"), [("fsdp2", RANK), ("mixed3", OPTIM)])
def test_no_file_of_the_source_is_written_over(copy, case, file):
    folder = copy(case)
    for rank in 0, 1:
        with pytest.raises(ckpt.InvalidArgumentError, match="another name"):
            ckpt.convert(folder, folder / file.format(rank), overwrite=True)


def test_strays_with_the_trainers_names_leave_a_model_alone(tmp_path):
    ckpt.save(tmp_path / "model.safetensors", {"w": np.ones(2)})
    (tmp_path / "optimizer_0").mkdir()
    for name in (
        "config.json",
        "optimizer_0/notes.txt",
        "latest",
        "latest_checkpointed_iteration.txt",
    ):
        (tmp_path / name).write_text("{}")
    assert ckpt.verify(tmp_path).ok


def test_ranks_that_state_no_cut_are_not_joined(tmp_path):
    for rank in 0, 1:
        ckpt.save(tmp_path / RANK.format(rank), {"w": np.full(2, rank)})
    refuses(tmp_path, ckpt.FailedPreconditionError, "do not say how they join")


def test_a_trainers_step_has_the_ranks_state_beside_its_weights(copy, tmp_path):
    folder = copy("zero2")
    (folder / "config.json").write_text("{}")
    ckpt.convert(folder, folder / "model.safetensors", cast={"*.weight": "float16"})
    assert ckpt.load(folder)["mix.weight"].dtype == np.float16
    assert ckpt.verify(folder).parts == ("model", "masters", "optimizer", "engine")
    ckpt.convert(folder, f"{tmp_path}/all/")
    assert ckpt.diff(folder, tmp_path / "all").equal
    (tmp_path / "all" / OPTIM.format(2)).touch()  # as an export of a larger job leaves it
    ckpt.convert(folder, f"{tmp_path}/all/", overwrite=True)
    assert ckpt.diff(folder, tmp_path / "all").equal
    with pytest.raises(ckpt.InvalidArgumentError, match="whole or not at all"):
        ckpt.convert(folder, f"{tmp_path}/some/", parts=True, exclude="optimizer/*")
    ckpt.convert(folder, f"{tmp_path}/release/", strip_optimizer=True)
    assert {*(file.name for file in (tmp_path / "release").iterdir())} == {
        "config.json",
        "model.safetensors",
    }
    with pytest.raises(ckpt.InvalidArgumentError, match="delete them yourself"):
        ckpt.convert(folder, f"{folder}/", strip_optimizer=True, overwrite=True)
    (folder / "global_step2/mp_rank_00_model_states.pt").unlink()
    assert not ckpt.verify(folder).ok
    shutil.rmtree(folder / "global_step2")
    assert ckpt.verify(folder).ok
