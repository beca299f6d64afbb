"""Models whose scales are tensors beside their weights: casting them, and dequantizing them."""

import json
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2, float8_e8m0fnu

import ckpt
from ckpt.storage.versioned_files import FileSet
from tests.formats.support import allocating_at_most
from tests.support import assert_same


def codes(*shape, dtype=float8_e4m3fn):
    return np.random.default_rng(0).uniform(-100, 100, shape).astype(dtype)


def scales(*shape):
    return np.asarray(np.random.default_rng(1).uniform(1e-4, 1e-3, shape), np.float32)


def floats(stored, scale, block):
    spread = np.kron(scale.astype(np.float32), np.ones(block, np.float32))
    return stored.astype(np.float32) * spread[tuple(map(slice, stored.shape))]


def model(folder, tensors, scheme=None, name="model.safetensors", **config):
    if scheme or config:
        config |= {"quantization_config": scheme} if scheme else {}
        (folder / "config.json").write_text(json.dumps(config))
    return ckpt.save(folder / name, tensors, durable=False)


def layer(**parts):
    return {f"attn.fc.{name}": value for name, value in parts.items()}


def in_blocks(*block):
    return {"quant_method": "fp8", "weight_block_size": block}


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


F8, X, S = codes(4, 4), scales(), scales(4, 1)
U8, I8, I32 = (np.ones((4, 4), dtype) for dtype in ("u1", "i1", "i4"))
CACHE = {"attn.k_scale": X, "attn.v_scale": X}
FP8 = {
    "transformers": layer(weight=F8, weight_scale_inv=X, activation_scale=X),
    "deepseek": layer(weight=F8, scale=X),
    "mistral": layer(weight=F8, qscale_weight=X, qscale_act=X),
    "fbgemm": layer(weight=F8, weight_scale=X, input_scale_ub=X),
    "compressed-tensors": layer(weight=F8, weight_scale=X, input_scale=X) | CACHE,
    "modelopt": layer(weight=F8, weight_scale=X, input_scale=X, k_scale=X, v_scale=X),
    "comfy": layer(weight=F8, scale_weight=X, scale_input=X) | {"m.scaled_fp8": F8[0, :2]},
    "new comfy": layer(weight=F8, weight_scale=X, comfy_quant=U8[0]),
}
OTHERS = [
    ("GPTQ", layer(qweight=I32, qzeros=I32, scales=S, g_idx=I32[0])),
    ("bitsandbytes", layer(weight=I8, SCB=S)),
    ("bitsandbytes", layer(weight=U8, **{"weight.absmax": U8, "weight.nested_absmax": S})),
    ("bitsandbytes", layer(weight=S.astype(bfloat16), **{"weight.absmax": S})),
    ("packed compressed-tensors", layer(weight_packed=I32, weight_scale=S)),
    ("packed", layer(weight_packed=U8, weight_scale=F8, weight_global_scale=X)),
    ("NVFP4", layer(weight=U8, weight_scale=F8, weight_scale_2=X, input_scale=X)),
    ("MXFP4", layer(down_proj_blocks=U8, down_proj_scales=U8.view(float8_e8m0fnu))),
    ("MLX", layer(weight=I32.view("u4"), scales=S, biases=S)),
    ("int8 codes", layer(weight=I8, weight_scale=S)),
    ("pre_quant_scale", layer(weight=F8, weight_scale=X, pre_quant_scale=S)),
    ("_data", layer(**{"weight._data": F8, "weight._scale": S})),
    ("_qdata", layer(_weight_qdata=F8, _weight_scale=S)),
    ("codebooks", layer(codes=I32.astype("i2"), codebooks=S, scales=S)),
    ("uint8|weight_scale", layer(weight=F8, weight_scale=U8[:, :1])),
]


@pytest.mark.parametrize("parts", [*FP8.values(), *(parts for _, parts in OTHERS), CACHE])
def test_a_cast_leaves_codes_and_scales_alone(tmp_path, parts):
    path = model(tmp_path, parts | layer(bias=S))
    assert_same(ckpt.load(path, cast="float16"), parts | layer(bias=S.astype("f2")))


def test_learned_scales_are_no_part_of_a_scheme(tmp_path):
    learned = {"attn.q_scale": S, "attn.k_scale": S, "norm.scale": S}
    path = model(tmp_path, FP8["transformers"] | learned)
    loaded = ckpt.load(path, dequantize=True, cast="float16", exclude="*.fc.*")
    assert_same(loaded, dict.fromkeys(learned, S.astype("f2")))


@pytest.mark.parametrize("scheme", FP8)
def test_only_the_floats_are_left(tmp_path, scheme):
    assert_same(
        ckpt.load(model(tmp_path, FP8[scheme]), dequantize=True), layer(weight=F8.astype("f4") * X)
    )


@pytest.mark.parametrize(("name", "parts"), OTHERS)
def test_other_schemes_are_refused_by_name(tmp_path, name, parts):
    with pytest.raises(ckpt.UnimplementedError, match=f"({name}).*drop dequantize="):
        ckpt.open(model(tmp_path, parts), dequantize=True)


@pytest.mark.parametrize(
    ("shape", "grid", "block", "scheme"),
    [
        ((6, 4), (6, 1), (1, 4), None),
        ((4, 4), (4,), (1, 4), None),
        ((6, 4), (1, 4), (6, 1), None),
        ((256, 384), (2, 3), (128, 128), None),
        ((576, 256), (5, 2), (128, 128), None),
        ((3, 6, 4), (3,), (1, 6, 4), None),
        ((192, 200), (2, 2), (128, 128), in_blocks(128, 128)),
        ((192, 200), (2, 2), (96, 100), in_blocks(96, 100)),
        ((700, 650), (6, 11), (128, 64), in_blocks(128, 64)),
        ((3, 10, 12), (3, 2, 2), (1, 8, 8), in_blocks(8, 8)),
        ((10, 12), (2, 2), (8, 8), compressed(block_structure=[8, 8])),
        ((10, 12), (10, 4), (1, 3), compressed(group_size=3)),
    ],
)
def test_scales_by_channel_and_by_block(tmp_path, shape, grid, block, scheme):
    stored, scale = codes(*shape, dtype=float8_e5m2), scales(*grid)
    expected = floats(stored, scale.reshape(*grid, *[1] * (len(shape) - len(grid))), block)
    path = model(tmp_path, layer(weight=stored, weight_scale_inv=scale), scheme)
    with pickle.loads(pickle.dumps(ckpt.open(path, dequantize=True))) as opened:
        assert_same(opened, layer(weight=expected))
        for index in np.s_[1::2, 3:], np.s_[2], np.s_[:0], np.s_[::-1, ::-1]:
            assert_same(opened.read("attn.fc.weight", index), expected[index])
        chunks = [chunk.ravel() for _, chunk in opened.chunks("attn.fc.weight", stored.size)]
        assert_same(np.concatenate(chunks), expected.ravel())


@pytest.mark.parametrize("dtype", [np.uint8, float8_e8m0fnu])
def test_stacked_experts_with_exponents_for_scales(tmp_path, dtype):
    stored, powers = codes(2, 3, 64), np.arange(120, 132, dtype="u1").reshape(2, 3, 2)
    parts = layer(up=stored, up_scale_inv=powers.view(dtype), up_activation_scale=scales(2))
    path = model(tmp_path, parts, text_config={"quantization_config": in_blocks(128, 128)})
    expected = floats(stored, 2 ** (powers - 127.0), (1, 1, 32))
    assert_same(ckpt.load(path, dequantize=True), layer(up=expected))


def test_int8_where_the_config_says_so(tmp_path):
    stored, zeros = codes(4, 4, dtype="i1"), codes(4, 1, dtype="i1")
    path = model(
        tmp_path, layer(weight=stored, weight_scale=S, weight_zero_point=zeros), compressed()
    )
    assert_same(ckpt.load(path, dequantize=True), layer(weight=(stored.astype("f4") - zeros) * S))


@pytest.mark.parametrize(
    ("parts", "scheme", "message"),
    [
        (layer(weight=S), {"quant_method": "hqq"}, "quant_method 'hqq'"),
        (FP8["fbgemm"], compressed() | {"transform_config": {"a": 1}}, "transform_config"),
        (layer(weight=I8, scale=S), in_blocks(128, 128), "int8 codes"),
        (layer(weight=F8), in_blocks(128, 128), "no scale"),
        (FP8["fbgemm"] | {"b.weight": F8}, None, "'b.weight'.*no scale"),
        (layer(weight=F8, odd_scale=X), None, "no scale"),
        (layer(weight=S, weight_scale_inv=X), None, "no codes"),
        (layer(weight=codes(192, 192), weight_scale=scales(2, 2)), None, "weight_block_size"),
        (layer(weight=codes(8, 8), weight_scale=scales(2, 2)), in_blocks(2, 2), "covers it"),
        (layer(up=codes(2, 4, 4), up_scale=scales(2, 4)), None, "covers it"),
        (layer(weight=codes(4, 64), weight_scale=scales(4, 2), comfy_quant=U8), None, "covers it"),
    ],
)
def test_what_is_not_certain_is_refused(tmp_path, parts, scheme, message):
    with pytest.raises(ckpt.UnimplementedError, match=message):
        ckpt.convert(model(tmp_path, parts, scheme), tmp_path / "out.npz", dequantize=True)


def test_floats_without_scales_and_other_metadata_stay(tmp_path):
    assert_same(ckpt.load(model(tmp_path, layer(weight=F8)), dequantize=True), layer(weight=F8))
    metadata = {"_quantization_metadata": "{}", "author": "me"}
    path = ckpt.save(tmp_path / "m.safetensors", FP8["fbgemm"], metadata=metadata)
    assert ckpt.open(path, dequantize=True).metadata == {"author": "me"}


@pytest.mark.parametrize(
    ("config", "dtype"),
    [({}, "float16"), ({"torch_dtype": "bfloat16"}, "bfloat16"), ({"dtype": "float32"}, "float32")],
)
def test_the_dtype_is_the_models_and_a_cast_rounds_once(tmp_path, config, dtype):
    stored, scale = codes(40, 4), scales(40, 1)
    path = model(tmp_path, layer(weight=stored, weight_scale=scale, bias=S.astype("f2")), **config)
    exact = stored.astype("f4") * scale
    opened = ckpt.open(path, dequantize=True, rename={"attn.fc.weight": "w"})
    assert_same(opened["w"], exact.astype(dtype))
    for target in "float32", "float16", "bfloat16":
        assert_same(pickle.loads(pickle.dumps(opened.cast(target)))["w"], exact.astype(target))


def test_a_large_weight_is_read_once_in_bounded_memory(tmp_path, monkeypatch):
    stored = np.tile(codes(128, 4096), (64, 1))
    parts = layer(weight=stored, weight_scale_inv=scales(64, 32))
    path, sizes, read_into = model(tmp_path, parts, name="m.pt"), [], FileSet.read_into

    def noting(self, number, offset, buffer):
        sizes.append(buffer.nbytes)
        return read_into(self, number, offset, buffer)

    monkeypatch.setattr(FileSet, "read_into", noting)
    with allocating_at_most(2 * stored.size):  # half of what its floats take
        ckpt.convert(path, tmp_path / "out.safetensors", dequantize=True, durable=False)
    assert stored.size <= sum(sizes) < 1.1 * stored.size


@pytest.mark.parametrize("home", ["", "unet"])
@pytest.mark.parametrize("dst", ["m", "out"])
def test_the_config_of_a_dequantized_model(tmp_path, home, dst):
    scheme = {"quantization_config": in_blocks(8, 8), "dtype": "bfloat16"}
    folder, plain = tmp_path / "m" / home, {"dtype": "bfloat16"}
    stored = {"fc.weight": codes(8, 8), "fc.weight_scale_inv": np.full((1, 1), 2, "f4")}
    ckpt.save(folder / "model.safetensors", stored)
    (folder / "config.json").write_text(json.dumps(scheme | {"text_config": scheme}))
    (folder / "hf_quant_config.json").write_text("{}")
    if home:
        (tmp_path / "m/model_index.json").write_text('{"unet": [], "vae": []}')
        ckpt.save(tmp_path / "m/vae/model.safetensors", {"w": np.ones(2)})
    ckpt.convert(tmp_path / "m", f"{tmp_path / dst}/", dequantize=True, overwrite=True)
    result = tmp_path / dst / home
    assert json.loads((result / "config.json").read_text()) == plain | {"text_config": plain}
    assert sorted(file.name for file in result.iterdir()) == ["config.json", "model.safetensors"]
    assert_same(
        ckpt.load(result), {"fc.weight": stored["fc.weight"].astype(bfloat16) * bfloat16(2)}
    )


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_pytorchs_quantized_tensors_are_refused(tmp_path, torch):
    weight = torch.quantize_per_tensor(torch.ones(2, 2), 0.5, 3, torch.qint8)
    torch.save({"w": weight}, tmp_path / "m.pt")
    with pytest.raises(ckpt.UnimplementedError, match="PyTorch's quantized tensors"):
        ckpt.open(tmp_path / "m.pt", dequantize=True)


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_folder_comes_out_as_transformers_dequantizes_it(tmp_path, torch, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "moe_intermediate_size": 16}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    experts = {"num_experts": 2, "num_experts_per_tok": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=50, **sizes, **counts, **experts)
    auto, fp8 = transformers.AutoModelForCausalLM, tmp_path / "fp8"
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained(fp8)
    tensors = ckpt.load(fp8)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        rows, columns = tensors[key].shape
        tensors |= {key: codes(rows, columns), f"{key}_scale_inv": scales(rows // 8, columns // 16)}
    model(fp8, tensors, in_blocks(8, 16), **json.loads((fp8 / "config.json").read_text()))

    ckpt.convert(fp8, f"{tmp_path}/out/", dequantize=True)
    ours, report = auto.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and not hasattr(ours.config, "quantization_config")
    how = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = auto.from_pretrained(fp8, quantization_config=how)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    tokens = torch.arange(9)[None]
    assert torch.equal(ours(tokens).logits, theirs(tokens).logits)


def test_no_edit_parts_codes_from_their_scales(tmp_path):
    codes, out = np.ones((4, 4), "float8_e4m3fn"), tmp_path / "out.safetensors"
    scales = np.arange(1, 5, dtype="f4").reshape(4, 1)
    path = ckpt.save(tmp_path / "m.safetensors", {"fc.weight": codes, "fc.weight_scale": scales})
    floats = ckpt.save(tmp_path / "new.npz", {"fc.weight": np.full((4, 4), 7, "f4")})
    edits = {"overlay": floats, "transpose": {"*.weight": (1, 0)}, "cast": {"*.weight": "bfloat16"}}
    for option, value in edits.items():
        with pytest.raises(ckpt.InvalidArgumentError, match="--dequantize"):
            ckpt.convert(path, out, **{option: value})
    with ckpt.open(path) as model:
        with pytest.raises(ckpt.InvalidArgumentError, match="away from their scales"):
            model.take("fc.weight", [3, 2, 1, 0])
        assert model.take("fc.*", [3, 2])["fc.weight_scale"].tolist() == [[4], [3]]
    turned = ckpt.load(ckpt.convert(path, out, transpose={"fc.*": (1, 0)}), dequantize=True)
    np.testing.assert_array_equal(turned["fc.weight"], np.tile(scales.T, (4, 1)))
    ckpt.convert(path, out, overlay=floats, dequantize=True, overwrite=True)
    assert (ckpt.load(out)["fc.weight"] == 7).all()
