import functools
import hashlib
import shutil
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import write_classes

from pipeline import UserError
from pipeline.config import DataConfig
from pipeline.data import download
from pipeline.data.download import download_dataset
from pipeline.data.readers.layouts import read_manifest


@pytest.fixture
def publish_archive(tmp_path, monkeypatch):
    """Serve tmp_path/content as a data set's archive, on loopback."""
    server = HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish_archive(name, archive_format, **overrides):
        file = Path(shutil.make_archive(tmp_path / name, archive_format, tmp_path / "content"))
        fields = {
            "url": f"http://127.0.0.1:{server.server_port}/{file.name}",
            "md5": hashlib.md5(file.read_bytes()).hexdigest(),
        }
        monkeypatch.setitem(download.SOURCES, name, download.SOURCES[name]._replace(**fields | overrides))

    yield publish_archive
    server.shutdown()
    server.server_close()


def test_caltech101_is_an_archive_in_an_archive(publish_archive, tmp_path):
    write_classes(tmp_path / "inner/101_ObjectCategories", numbers=[0])
    shutil.make_archive(tmp_path / "content/caltech-101/101_ObjectCategories", "gztar", tmp_path / "inner")
    publish_archive("caltech101", "zip")
    samples = read_manifest(download_dataset("caltech101", tmp_path / "data"), DataConfig()).samples
    assert [sample.label for sample in samples] == ["ant", "bee", "cat"]


def test_cifar10_records_become_class_directories(publish_archive, tmp_path):
    batches = tmp_path / "content/cifar-10-batches-bin"
    batches.mkdir(parents=True)
    (batches / "batches.meta.txt").write_text("airplane\nbird\n\n")
    for name, label in (("data_batch_1", 0), ("test_batch", 1)):
        (batches / f"{name}.bin").write_bytes(bytes([label] + [10] * 1024 + [20] * 1024 + [30] * 1024))
    publish_archive("cifar10", "gztar")
    manifest = read_manifest(download_dataset("cifar10", tmp_path / "data"), DataConfig())
    assert {(sample.label, sample.split) for sample in manifest.samples} == {("airplane", "train"), ("bird", "test")}
    assert (np.asarray(Image.open(manifest.root / manifest.samples[0].path)) == [10, 20, 30]).all()


def test_a_wrong_checksum_or_a_missing_file_leaves_nothing(publish_archive, tmp_path):
    write_classes(tmp_path / "content", numbers=[0])
    publish_archive("food101", "gztar", md5="0" * 32)
    with pytest.raises(UserError, match="checksum"):
        download_dataset("food101", tmp_path / "out/data")
    (tmp_path / "food101.tar.gz").unlink()
    with pytest.raises(UserError, match="404"):
        download_dataset("food101", tmp_path / "out/data")
    assert list((tmp_path / "out").iterdir()) == []
