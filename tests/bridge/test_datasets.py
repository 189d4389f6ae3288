"""`load_dataset`, on small files in the official formats."""

import hashlib
import pickle

import numpy as np
import pytest
import scipy.io
from torchvision import datasets

import torch_bridge as tb

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)


def _md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_mnist(mnist):
    assert mnist.images.shape == (10_000, 28, 28, 1)
    assert mnist.labels[:5].tolist() == [7, 2, 1, 0, 4]


def test_svhn_calls_its_zero_ten(tmp_path, monkeypatch):
    path = tmp_path / "test_32x32.mat"
    scipy.io.savemat(path, {"X": IMAGES.transpose(1, 2, 3, 0), "y": np.array([[10], [1], [9]])})
    monkeypatch.setitem(datasets.SVHN.split_list, "test", ["", path.name, _md5(path)])
    dataset = tb.load_dataset("SVHN", root=tmp_path)
    assert np.array_equal(dataset.images, IMAGES) and dataset.labels.tolist() == [0, 1, 9]


@pytest.mark.parametrize(
    ("name", "labels_key"), [("CIFAR10", "labels"), ("CIFAR100", "fine_labels")]
)
def test_cifar(tmp_path, monkeypatch, name, labels_key):
    loader = getattr(datasets, name)
    folder = tmp_path / loader.base_folder
    folder.mkdir()
    batch, meta = folder / "batch", folder / loader.meta["filename"]
    rows = IMAGES.transpose(0, 3, 1, 2).reshape(3, -1)
    batch.write_bytes(pickle.dumps({"data": rows, labels_key: [1, 0, 1]}))
    meta.write_bytes(pickle.dumps({loader.meta["key"]: ["apple", "bee"]}))
    for split in ("train_list", "test_list"):
        monkeypatch.setattr(loader, split, [["batch", _md5(batch)]])
    monkeypatch.setitem(loader.meta, "md5", _md5(meta))
    dataset = tb.load_dataset(name, train=True, root=tmp_path)
    assert np.array_equal(dataset.images, IMAGES)
    assert (dataset.labels.tolist(), dataset.class_names) == ([1, 0, 1], ["apple", "bee"])


def test_a_failed_download_says_what_to_do(tmp_path, monkeypatch):
    def offline(self):
        raise OSError("no route")

    monkeypatch.setattr(datasets.SVHN, "download", offline)
    with pytest.raises(OSError, match=r"no route.*--data"):
        tb.load_dataset("svhn", root=tmp_path)
