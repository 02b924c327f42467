"""Class lists and class indexes, and text in the encodings that people save it in."""

import json
from pathlib import Path

import pytest

from normzoo.data.class_lists import choose_classes
from normzoo.errors import UserError
from normzoo.files import read_text

CLASSES = ["21", "3", "cat", "dog", "eel", "n01", "n02", "n03", "tench, Tinca"]


def chosen(content, name="list.txt"):
    Path(name).write_text(content)
    return [CLASSES[label] for label in choose_classes(CLASSES, name, None)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("n01,n02\nn03\n", ["n01", "n02", "n03"]),
        ("'n01', 'n02',\n'n03'", ["n01", "n02", "n03"]),
        ("n01 n03", ["n01", "n03"]),
        ("cat;dog\teel", ["cat", "dog", "eel"]),
        ("wnid,name\nn01,fish\nn02 big cat, wild", ["n01", "n02"]),
        ("sep=;\nname;wnid;remarks\ntench;n03;\nfish;n01;small", ["n01", "n03"]),
        ("0,cat\n1,dog", ["cat", "dog"]),
        ("tench, Tinca\ncat,cat", ["cat", "tench, Tinca"]),
    ],
)
def test_text_lists(text, expected):
    assert chosen(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n01,n09", "'n09'"),
        ("n09,n01", "n09"),
        ("22, 21", "22"),
        ("n01 n02 n09", "'n09'"),
        ("cat,dog\neel,dgo", "'dgo'"),
        ("n01,n02\nn02", "twice"),
    ],
)
def test_a_wrong_class_does_not_pass_for_a_description(text, message):
    with pytest.raises(UserError, match=message):
        chosen(text)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ({"0": ["n01", "tench"], "1": ["n03", "cat"]}, ["n01", "n03"]),
        ({"n02": "cat, dog", "n01": "tench"}, ["n01", "n02"]),
        ({"dog": 3, "cat": 21}, ["cat", "dog"]),
        ({"id2label": {"0": "dog", "1": "tench, Tinca"}, "size": 3}, ["dog", "tench, Tinca"]),
        ({"21": "fire lily", "3": "sweet pea"}, ["21", "3"]),
        (["eel", 21], ["21", "eel"]),
    ],
)
def test_json_indexes(index, expected):
    assert chosen(json.dumps(index, indent=1), "index.json") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"3": "cat"}', "either side"), ('["cat",', "line 1"), ('{"0": "cat", "0": "dog"}', "twice"), ("[]", "empty")],
)
def test_bad_json_indexes(text, message):
    with pytest.raises(UserError, match=message):
        chosen(text, "index.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_short_texts_come_back_as_they_were_written(encoding, tmp_path):
    for text in ("", "a\n", "café", "cat\nélans\n", "5€\r\n", "œuf\ndog\n", "# ½\nseed: 1\n"):
        if text[:1] != "œ" or not encoding.startswith("utf-16-"):  # without a mark, it must begin with Latin-1
            (tmp_path / "text").write_bytes(text.encode(encoding))
            assert read_text(tmp_path / "text", 100) == text


def test_a_binary_file_is_no_text(tmp_path):
    (tmp_path / "list.xlsx").write_bytes(b"PK\3\4\x14\0\6\0\x81\x90\xff")
    with pytest.raises(UserError, match="not a text file"):
        read_text(tmp_path / "list.xlsx", 100)
