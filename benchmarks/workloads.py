"""The tensors that the benchmarks move."""

import numpy as np

import ckpt


def gpt2_shapes():
    """GPT-2 small: 148 tensors, 498 MB in float32."""
    width = 768
    shapes = {"wte": (50257, width), "wpe": (1024, width)}
    for layer in range(12):
        for name in "ln_1", "ln_2":
            shapes |= {f"h{layer}/{name}/g": (width,), f"h{layer}/{name}/b": (width,)}
        dense = {"attn/qkv": (1, 3), "attn/proj": (1, 1), "mlp/fc": (1, 4), "mlp/proj": (4, 1)}
        for name, (rows, columns) in dense.items():
            shapes[f"h{layer}/{name}/w"] = (rows * width, columns * width)
            shapes[f"h{layer}/{name}/b"] = (columns * width,)
    return shapes | {"ln_f/g": (width,), "ln_f/b": (width,)}


def gpt2():
    random = np.random.default_rng(0)
    return {name: random.random(shape, np.float32) for name, shape in gpt2_shapes().items()}


def large():
    """A Llama's shapes: 111 tensors, 499 MB in float32."""
    width, inner = 768, 2048
    shapes = {"embed": (32000, width), "norm": (width,), "head": (32000, width)}
    for layer in range(12):
        rows = {"q": width, "k": 256, "v": 256, "o": width, "gate": inner, "up": inner}
        shapes |= {f"layers.{layer}.{name}": (count, width) for name, count in rows.items()}
        shapes[f"layers.{layer}.down"] = (width, inner)
        shapes |= {f"layers.{layer}.{name}": (width,) for name in ("norm_1", "norm_2")}
    random = np.random.default_rng(0)
    return {name: random.random(shape, np.float32) for name, shape in shapes.items()}


def small():
    """10,000 tensors of 64 bytes to 3.5 KB, in 28 shapes."""
    random = np.random.default_rng(0)
    return {
        f"layers.{number}.weight": random.random((1 + number % 7, 16 << number % 4), np.float32)
        for number in range(10_000)
    }


def one_matrix():
    """As many bytes as `gpt2`."""
    return np.random.default_rng(0).random((15190, 8192), np.float32)


def many(count, elements=256):
    """In key order, in which TensorFlow reads small tensors several times as fast."""
    random = np.random.default_rng(0)
    return {
        f"block_{number // 100:05}/unit_{number % 100:02}/w": random.random(elements, np.float32)
        for number in range(count)
    }


def sliced(count):
    return {"x": ckpt.PartitionedVariable(np.ones((count, 256), np.float32), count)}


def flat(size):
    return {"x": np.ones(size, np.uint8)}
