from dataclasses import replace
from pathlib import Path

import pytest

from jaxperturb.io.inputs import Input
from jaxperturb.io.labels import Classes, labelled, labels_from_folders
from torch_bridge.loading.datasets import wordnet_ids

NAMED = Classes(3, ["tabby, tabby cat", "golden retriever", "émeu"], wordnet_ids)


@pytest.fixture(autouse=True)
def _every_file_is_an_image(monkeypatch):
    monkeypatch.setattr("jaxperturb.io.labels.is_unreadable", lambda path: False)


def _inputs(*paths):
    return [Input(Path("photos", p), p, 0, Path(p).parent.name) for p in paths]


FILES = _inputs("a/one.jpg", "a/my two.PNG", "b/three.jpg")


def _read(tmp_path, text, inputs=FILES, column=None, classes=NAMED):
    (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return [item.label for item in labelled(inputs, classes, tmp_path / "labels.csv", column)]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\none.jpg,2\nmy two.PNG,0\nthree.jpg,1\n",
        "\ufeffone.jpg;2\r\n\r\n;\r\nMY TWO.png;0,0\r\nthree.jpg; 1.0",
        "Mine, 2\n\nLabel\tNote\tFile\n2\tx\ta\\one.jpg\n0\t\t./a/my two.PNG\n1\t\tb/three.jpg\n",
        'sep=,\n,image,class\n0,one,ÉMEU\n1,my two,"tabby, tabby cat"\n2,three,Golden_Retriever\n',
        'other.jpg 1\nthree.jpg 1\n"my two.PNG"  0\none.jpg 2\none.jpg émeu\n',
        "one.jpg,2\nmy\xa0two.png,0\nthree.jpg,1",
        "Labels\nid,file,class\n0,one,2\n1,my two,0\n2,three,1",
        "Labels\none.jpg,e\u0301meu\nmy two.png,0\nthree.jpg,1.00e+00",
        "photos/a/one.jpg|2\rphotos/a/my two.PNG|tabby cat\rphotos/b/three.jpg|1\r",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert _read(tmp_path, text) == [2, 0, 1]


def test_a_name_of_two_words_is_not_cut(tmp_path):
    classes = Classes(3, ["sea", "sea lion", "lion"], wordnet_ids)
    text = "one.jpg sea lion\nthree.jpg sea\n"
    assert _read(tmp_path, text, FILES[::2], classes=classes) == [1, 0]


def test_numbers_that_name_classes_are_names_and_not_indices(tmp_path):
    classes = Classes(3, ["2", "0", "50"], wordnet_ids)
    assert _read(tmp_path, "one,2\nmy two,50.0\nthree,0", classes=classes) == [0, 2, 1]
    with pytest.raises(ValueError, match="none is named 1"):
        _read(tmp_path, "one,2\nmy two,1\nthree,0", classes=classes)


def test_labels_follow_the_head(tmp_path):
    several = replace(NAMED, task="multilabel")
    text = "file,labels\none,0;2\nmy two,\nthree,golden retriever\nthree,émeu"
    assert _read(tmp_path, text, classes=several) == [(1, 0, 1), (0, 0, 0), (0, 1, 1)]
    value = Classes(1, None, wordnet_ids, "regression")
    text = "file;target\none;1,5\nmy two;-3\nthree;2e1"
    assert _read(tmp_path, text, classes=value) == [(1.5,), (-3,), (20,)]


def test_splits_are_not_classes():
    inputs = _inputs("Train/x.png", "Val/x.png")
    with pytest.raises(ValueError, match="are splits of a data set"):
        labels_from_folders(inputs, Classes(2, None, wordnet_ids))


def test_numbered_files_are_not_taken_for_labels(tmp_path):
    inputs = _inputs("0.png", "1.png", "2.png")
    assert _read(tmp_path, "label,id\n1,0\n2,1\n0,2\n", inputs) == [1, 2, 0]
    assert _read(tmp_path, "f,a,b\n0.png,1,0\n1.png,1,2\n2.png,1,2", inputs, "B") == [0, 2, 2]
    with pytest.raises(ValueError, match="Either of two columns"):
        _read(tmp_path, "1,0\n2,1\n0,2\n", inputs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names any of the images"),
        ("one,2\nmy two,\nthree,1", "no label for 1 image.*my two"),
        ("one,2\nmy two,3\nthree,1", "Label 3 is out of range"),
        ("one,2\nmy two,tabbi\nthree,1", "Close: tabby"),
        ("one,2\nmy two,0\nthree,1\nONE,1", "the labels 2 and 1"),
        ("f,a,b\none,2,1\nmy two,0,1\nthree,1,1", "`label_column`"),
        ("one,émeu".encode("cp1252"), "not UTF-8"),
        ("file,x,y,w,h\none,0,2,5,5\nmy two,1,0,5,5\nthree,2,1,5,5", "none is headed 'label'"),
        ("file;Fold\none;2\nmy two;0\nthree;1", "headed 'Fold', which is no label"),
        (",file\n0,one\n1,my two\n2,three", "which is no label"),
        ("file,label\none,0,2\nmy two,1,0\nthree,2,1", "2 headings for rows of 3 cells"),
        ("one,3\nmy two,1\nthree,2", "`label_offset=-1`"),
    ],
)
def test_what_is_wrong_with_a_table_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        _read(tmp_path, text)


def test_one_name_in_two_folders_is_ambiguous(tmp_path):
    inputs = _inputs("a/x.jpg", "b/x.jpg")
    assert _read(tmp_path, "b/x.jpg,0\na/x.jpg,1", inputs) == [1, 0]
    with pytest.raises(ValueError, match="Give its folder too"):
        _read(tmp_path, "x.jpg,0", inputs)


@pytest.mark.parametrize(
    ("folders", "classes", "expected"),
    [
        (["n02123045", "n01440764"], Classes(1000, None, wordnet_ids), [281, 0]),
        (["n02123045", "n01440764"], Classes(2, None, wordnet_ids), [1, 0]),
        (["Émeu", "tabby_cat"], NAMED, [2, 0]),
        (["7", "03"], Classes(10, None, wordnet_ids), [7, 3]),
        (["10", "2"], Classes(3, ["1", "10", "2"], wordnet_ids), [1, 2]),
    ],
)
def test_class_folders(folders, classes, expected):
    assert labels_from_folders(_inputs(*(f"{f}/x.png" for f in folders)), classes) == expected


@pytest.mark.parametrize(
    ("folders", "size", "message"),
    [(["cat", "dog"], 3, "not classes"), (range(11), 11, "sorted as text")],
)
def test_folders_that_do_not_tell_the_classes(folders, size, message):
    with pytest.raises(ValueError, match=message):
        labels_from_folders(
            _inputs(*(f"{f}/x.png" for f in folders)), Classes(size, None, wordnet_ids)
        )
