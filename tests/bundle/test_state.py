from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import ckpt
from ckpt.compat.train import latest_checkpoint
from ckpt.fs.resolving.resolve import resolve
from ckpt.tensorflow.state_file import (
    MAX_STATE_BYTES,
    State,
    locate,
    parse_state,
    read_state,
    write_state,
)

TEXT = """\
model_checkpoint_path: "café-3"
all_model_checkpoint_paths: "café-2"
all_model_checkpoint_paths: "café-3"
all_model_checkpoint_timestamps: 10.5
all_model_checkpoint_timestamps: 20.25
last_preserved_timestamp: 5.0
"""
STATE = State("café-3", ("café-2", "café-3"), (10.5, 20.25), 5.0)

SAVED_AS = {
    "plain": TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr after a comment": ("# mine\n" + TEXT).replace("\n", "\r").encode(),
    "comments": ("# mine\n\n" + TEXT.replace("\n", "  # note\n")).encode(),
    "octal": TEXT.replace("é", r"\303\251").encode(),
    "hex": TEXT.replace("é", r"\xc3\xa9").encode(),
    "single quotes": TEXT.replace('"', "'").encode(),
    "latest twice": ('model_checkpoint_path: "old"\n' + TEXT).encode(),
    **{
        encoding: TEXT.encode(encoding)
        for encoding in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
    },
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_reads_the_file_as_people_save_it(form):
    assert parse_state(SAVED_AS[form], "state") == STATE


@pytest.mark.parametrize("path", [r"C:\Users\me\new\m", r"C:\temp\new", r".\train\n", r"run\model"])
@pytest.mark.parametrize("slash", ["\\", "\\\\"])
def test_windows_paths_read_escaped_or_pasted(path, slash):
    line = 'model_checkpoint_path: "{}"'.format(path.replace("\\", slash))
    assert parse_state(line.encode(), "state").latest == path


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (bytes(64), "only zeros"),
        (b"\x82\xa1a\x00\x01", "not text"),
        (b'all_model_checkpoint_paths: "a"', "no latest"),
        (b'model_checkpoint_path: "a"\nbest: "b"', "2:1.*best"),
        (b'model_checkpoint_path: "ckp', "1:24"),
        (rb'model_checkpoint_path: "a\000"', "NUL"),
    ],
)
def test_says_why_a_file_is_unusable(data, cause):
    with pytest.raises(ckpt.DataLossError, match=f"run/checkpoint .*{cause}"):
        parse_state(data, "run/checkpoint")


def test_a_code_page_in_the_folders_of_a_path_does_no_harm():
    line = 'model_checkpoint_path: "C:/Jos\u00e9/m-2"'.encode("cp1252")
    assert parse_state(line, "state").latest.endswith("/m-2")


@pytest.mark.parametrize("name", ["\u201cckpt-1\u201d", '"ckpt-1\u201d'])
def test_curly_quotes_never_lead_to_another_step(tmp_path, name):
    manager = ckpt.CheckpointManager(tmp_path)
    for step in 1, 2:
        manager.save(step, {"step": step})
    (tmp_path / "checkpoint").write_text(f"model_checkpoint_path: {name}\n", "utf-8")
    for read in ckpt.load, latest_checkpoint, lambda _: manager.restore({"step": 0}):
        with pytest.raises(ckpt.InvalidArgumentError, match="checkpoint has curly quotes"):
            read(tmp_path)


def test_a_huge_file_is_refused(tmp_path):
    with open(tmp_path / "checkpoint", "wb") as file:
        file.truncate(MAX_STATE_BYTES + 1)
    with pytest.raises(ckpt.DataLossError, match="limit"):
        read_state(resolve(tmp_path / "checkpoint"))


@given(name=st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1))
@example(name="\r\\r")
def test_any_name_survives(tmp_path, name):
    state = State(name, ("\udcff", name), (1e9 + 0.1, 1766643920.1234567), 3.0)
    write_state(resolve(tmp_path / "checkpoint"), state, durable=False)
    assert read_state(resolve(tmp_path / "checkpoint")) == state


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ("m-1", ["/new/run/m-1"]),
        ("./m-1", ["/new/run/m-1"]),
        ("best/m-1", ["/new/run/best/m-1", "/new/run/m-1", "/new/best/m-1"]),
        ("run/m-1", ["/new/run/run/m-1", "/new/run/m-1"]),
        ("../m-1", ["/new/run/m-1", "/new/m-1", "/m-1"]),
        ("/old/a/m-1", ["/new/run/m-1", "/new/run/a/m-1", "/old/a/m-1"]),
        ("/new/run/a/m-1", ["/new/run/a/m-1", "/new/run/m-1"]),
        ("C:\\a\\m-1", ["/new/run/m-1", "/new/run/a/m-1", "C:/a/m-1"]),
        ("gs://bucket/a/m-1", ["/new/run/m-1", "/new/run/a/m-1"]),
    ],
)
def test_candidates_come_best_first(named, expected):
    assert [each.path for each in locate(resolve("/new/run"), named)] == expected


def test_a_name_never_leads_to_another_store():
    folder = replace(resolve("/"), path="b/run", root="s3://")
    assert [each.url for each in locate(folder, "/m")] == ["s3://b/run/m"]
    assert locate(folder, "s3://b/old/m")[-1].url == "s3://b/old/m"


@pytest.mark.heavy
def test_tensorflow_and_ckpt_read_each_other(tf, tmp_path):
    file = resolve(tmp_path / "checkpoint")
    write_state(file, STATE)
    theirs = tf.train.get_checkpoint_state(str(tmp_path))
    assert theirs.model_checkpoint_path == str(tmp_path / "café-3")
    assert tuple(theirs.all_model_checkpoint_timestamps) == STATE.timestamps

    name = str(tmp_path / 'é "quoted" \\ \t-1')
    tf.compat.v1.train.update_checkpoint_state(str(tmp_path), name)
    assert read_state(file) == State(name, (name,))
