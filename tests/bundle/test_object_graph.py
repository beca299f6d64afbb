import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.tensorflow.object_graph import Attribute, Node, build_graph, encode_graph, parse_graph
from ckpt.tensorflow.object_graph_keys import address_of, variable_key
from ckpt.tensorflow.object_graph_rewrite import rewrite_graph

routes = st.lists(st.text("ab./S", min_size=1, max_size=3), min_size=1, max_size=3).map(tuple)


def key(path):
    return f"{path}/.ATTRIBUTES/VARIABLE_VALUE"


def key_at(root, route):
    node = root.at(route)
    return node.attributes[0].checkpoint_key if node and node.attributes else None


@given(routes)
def test_a_key_spells_its_route(route):
    assert address_of(variable_key(route)).route == route


@given(st.lists(routes, min_size=1, max_size=6, unique=True), st.data())
def test_after_any_edit_each_new_key_lies_on_its_route_and_no_other_is_left(old, data):
    new = data.draw(st.lists(routes, min_size=1, max_size=len(old), unique=True))
    shared = [(("shared", str(n)), route) for n, route in enumerate(old)]
    graph = build_graph(map(variable_key, old), shared)
    edit = dict.fromkeys(map(variable_key, old))
    edit.update(zip(list(edit), map(variable_key, new), strict=False))
    root = parse_graph(rewrite_graph(graph, edit))
    for n, route in enumerate(new):
        assert key_at(root, route) == key_at(root, ("shared", str(n))) == variable_key(route)
    left = [a.checkpoint_key for node in root.reachable() for a in node.attributes]
    assert sorted(left) == sorted(map(variable_key, new))


def test_children_keep_their_order():
    paths = ["net/inner/deep/w", "net/kernel", "net/gone", "net/bias"]
    graph = build_graph(map(key, paths), [(("net", "tied"), ("net", "kernel"))])
    edit = {key(path): key(path.replace("kernel", "w")) for path in paths} | {key("net/gone"): None}
    net = parse_graph(rewrite_graph(graph, edit)).at(["net"])
    assert list(net.children) == ["inner", "w", "bias", "tied"]


@pytest.mark.parametrize("new", ["a", None, key("\udcff")])
def test_no_graph_remains(new):
    assert rewrite_graph(build_graph([key("a")]), {key("a"): new}) is None


@given(st.binary(max_size=40))
def test_any_bytes_parse_or_are_refused(data):
    try:
        again = encode_graph(parse_graph(data, "m.ckpt"))
    except ckpt.DataLossError as error:
        assert "m.ckpt: the object graph is damaged" in str(error)
    else:
        assert encode_graph(parse_graph(again)) == again


def test_an_edge_to_no_node_is_damage():
    with pytest.raises(ckpt.DataLossError, match="node 7 of 1"):
        parse_graph(bytes.fromhex("0a07 0a05 0807 120161"))


@pytest.mark.parametrize(("nodes", "limit"), [(1 << 20, "524288"), (1 << 23, "4194304 fields")])
def test_an_absurd_graph_is_refused(nodes, limit):
    with pytest.raises(ckpt.DataLossError, match=f"over the limit of .*{limit}"):
        parse_graph(b"\x0a\x00" * nodes)


def test_routes_that_multiply_are_not_listed():
    old = key("/".join("a" * 5000))
    node = Node(attributes=[Attribute("VARIABLE_VALUE", "", old)])
    for _ in range(5000):
        node = Node({"a": node, "b": node})
    root = parse_graph(rewrite_graph(encode_graph(node), {old: "c" + old[1:]}))
    assert key_at(root, "b" * 5000) == key_at(root, "c" + "a" * 4999) == "c" + old[1:]


@pytest.mark.heavy
class TestWithTensorFlow:
    @pytest.fixture
    def edited(self, tf, tmp_path):
        """Write an object, edit its keys, and give the prefix. Only the graph is ckpt's work."""

        def edit(root, *substitutions, drop=None, rewrite=True):
            reader = tf.train.load_checkpoint(root.write(str(tmp_path / "old")))
            new_keys = {}
            for old in reader.get_variable_to_shape_map():
                new = old
                for pattern, replacement in substitutions:
                    new = re.sub(pattern, replacement, new)
                new_keys[old] = None if drop and re.search(drop, old) else new
            values = {new: reader.get_tensor(old) for old, new in new_keys.items() if new}
            if rewrite:
                values[OBJECT_GRAPH_KEY] = rewrite_graph(values[OBJECT_GRAPH_KEY], new_keys)
            tf.raw_ops.SaveV2(
                prefix=str(tmp_path / "new"),
                tensor_names=list(values),
                shape_and_slices=[""] * len(values),
                tensors=list(values.values()),
            )
            return str(tmp_path / "new")

        return edit

    @pytest.fixture
    def layer(self, tf):
        def make(value):
            module = tf.Module()
            module.kernel, module.bias = tf.Variable([value] * 2), tf.Variable(-value)
            return module

        return make

    @pytest.fixture
    def adam(self, tf):
        def make(layer, gradient):
            optimizer = tf.compat.v1.train.AdamOptimizer(0.0)
            optimizer.apply_gradients([(tf.constant([gradient] * 2), layer.kernel)])
            return optimizer

        return make

    def test_encoding_gives_tensorflows_bytes(self, tf, layer, adam, tmp_path):
        net = layer(1.0)
        net.me, net.odd, net.empty = net, {"a/b.c": net.bias}, tf.Module()
        prefix = tf.train.Checkpoint(net=net, opt=adam(net, 1.0)).save(str(tmp_path / "m"))
        graph = tf.train.load_variable(prefix, OBJECT_GRAPH_KEY)
        assert encode_graph(parse_graph(graph)) == graph

    @pytest.mark.parametrize(("rewrite", "bias"), [(True, -1), (False, 0)])
    def test_a_renamed_layer_is_silently_lost_unless_rewritten(
        self, tf, edited, layer, rewrite, bias
    ):
        prefix = edited(tf.train.Checkpoint(old=layer(1.0)), ("^old/", "new/"), rewrite=rewrite)
        into = layer(0.0)
        tf.train.Checkpoint(new=into).read(prefix).expect_partial()
        assert into.bias.numpy() == bias

    def test_swapped_layers(self, tf, edited, layer):
        saved = tf.train.Checkpoint(a=layer(1.0), b=layer(2.0))
        prefix = edited(saved, ("^[ab]", lambda m: "ab"[m[0] == "a"]))
        into = tf.train.Checkpoint(a=layer(0.0), b=layer(0.0))
        into.read(prefix).assert_consumed()
        assert (into.a.bias.numpy(), into.b.bias.numpy()) == (-2, -1)

    def test_a_renamed_layer_keeps_its_slots_and_its_other_routes(self, tf, edited, layer, adam):
        old = layer(3.0)
        saved = tf.train.Checkpoint(old=old, opt=adam(old, 10.0), tied=[old])
        prefix = edited(saved, ("^old/", "new/"), (r"\bopt/", "solver/"))
        new = layer(0.0)
        into = tf.train.Checkpoint(new=new, solver=adam(new, 0.0))
        into.read(prefix).assert_consumed()
        assert new.kernel.numpy().tolist() == [3, 3]
        assert into.solver.get_slot(new.kernel, "m").numpy() == pytest.approx([1, 1])

        by_alias, by_old_name = layer(0.0), layer(0.0)
        tf.train.Checkpoint(tied=[by_alias], old=by_old_name).read(prefix).expect_partial()
        assert (by_alias.bias.numpy(), by_old_name.bias.numpy()) == (-3, 0)

    def test_a_prefix_is_removed_or_added(self, tf, edited, layer):
        into = layer(0.0)
        prefix = edited(tf.train.Checkpoint(net=layer(4.0)), ("^net/", ""))
        tf.train.Checkpoint(root=into).read(prefix).assert_consumed()
        assert into.bias.numpy() == -4
        prefix = edited(tf.train.Checkpoint(net=layer(5.0)), ("^net/", "nets/0/"))
        tf.train.Checkpoint(nets=[into]).read(prefix).assert_consumed()
        assert into.bias.numpy() == -5

    def test_a_stripped_checkpoint(self, tf, edited, layer, adam):
        net = layer(6.0)
        prefix = edited(tf.train.Checkpoint(net=net, opt=adam(net, 10.0)), drop=r"\bopt/")
        into = layer(0.0)
        tf.train.Checkpoint(net=into).read(prefix).assert_consumed()
        assert into.kernel.numpy().tolist() == [6, 6]

        into = layer(0.0)
        status = tf.train.Checkpoint(net=into, opt=adam(into, 0.0)).read(prefix).expect_partial()
        assert into.bias.numpy() == -6
        with pytest.raises(AssertionError, match="not bound"):
            status.assert_existing_objects_matched()

    def test_a_slot_takes_its_variables_place(self, tf, edited, layer, adam):
        net = layer(7.0)
        saved = tf.train.Checkpoint(net=net, opt=adam(net, 10.0))
        prefix = edited(saved, (r"/\.OPTIMIZER_SLOT/opt/m", ""), drop=r"^opt|opt/v|kernel/\.ATTR")
        into = layer(0.0)
        tf.train.Checkpoint(net=into).read(prefix).assert_consumed()
        assert into.kernel.numpy() == pytest.approx([1, 1])

    def test_a_hash_table_moves_with_both_its_keys(self, tf, edited):
        saved, into = (tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0) for _ in "ab")
        saved.insert(np.int64([1]), np.int64([8]))
        prefix = edited(tf.train.Checkpoint(old=saved), ("^old/", "new/"))
        tf.train.Checkpoint(new=into).read(prefix).assert_consumed()
        assert into.lookup(np.int64([1])).numpy() == [8]

    def test_keras_layers_are_not_misplaced_by_their_second_names(self, tf, edited):
        keras = pytest.importorskip("tf_keras", reason="needs Keras 2: pip install tf_keras")
        saved, into = (
            keras.Sequential([keras.layers.Dense(2, input_shape=(2,)), keras.layers.Dense(2)])
            for _ in "ab"
        )
        swap = ("(?<=weights-)[01]", lambda m: str(1 - int(m[0])))
        prefix = edited(tf.train.Checkpoint(model=saved), swap)
        tf.train.Checkpoint(model=into).read(prefix).assert_consumed()
        for ours, theirs in zip(into.layers, reversed(saved.layers), strict=True):
            assert np.array_equal(ours.kernel, theirs.kernel)
