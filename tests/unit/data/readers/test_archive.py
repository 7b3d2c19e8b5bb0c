"""Extraction of zip and tar archives."""

import shutil
import struct
import tarfile
import zipfile
import zlib

import pytest
from planted import create_images, read_annotations

from pipeline import UserError
from pipeline.common.errors import Setting
from pipeline.data.readers.archive import extract_archive


@pytest.mark.parametrize(("encoding", "has_extra_field"), [("utf-8", False), ("cp437", False), ("cp1252", True)])
def test_zip_names_without_the_utf8_flag_are_decoded(encoding, has_extra_field, tmp_path):
    encoded_name = "thé".encode(encoding)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zip_file:
        entry = zipfile.ZipInfo("~" * len(encoded_name) + "/1.jpg")
        if has_extra_field:
            utf8_path = "thé/1.jpg".encode()
            checksum = zlib.crc32(encoded_name + b"/1.jpg")
            entry.extra = struct.pack("<HHBI", 0x7075, 5 + len(utf8_path), 1, checksum) + utf8_path
        zip_file.writestr(entry, "x")
        zip_file.writestr("tea/1.jpg", "y")
    content = (tmp_path / "a.zip").read_bytes()
    (tmp_path / "a.zip").write_bytes(content.replace(b"~" * len(encoded_name) + b"/", encoded_name + b"/"))
    assert {label for label, _ in read_annotations(tmp_path / "a.zip").values()} == {"thé", "tea"}


@pytest.mark.parametrize("archive_format", ["zip", "gztar", "xztar", "bztar"])
def test_truncated_archive_is_rejected(archive_format, tmp_path):
    create_images(tmp_path / "data", "{c}/{n}.jpg")
    file = tmp_path / shutil.make_archive(tmp_path / "packed", archive_format, tmp_path / "data")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(UserError, match="Cannot unpack"):
        read_annotations(file)


@pytest.mark.parametrize("name", ["../out.png", "a/../../out.png", "..\\out.png"])
def test_path_traversal_is_rejected(name, tmp_path):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as zip_file:
        zip_file.writestr(name, "x")
    with pytest.raises(UserError, match="outside"):
        extract_archive(tmp_path / "bad.zip", tmp_path / "output")
    assert not (tmp_path / "out.png").exists()


@pytest.mark.parametrize(
    ("entry_type", "size", "message"),
    [(tarfile.SYMTYPE, 0, "a link"), (tarfile.REGTYPE, 2**60, "exceeds the free disk space")],
)
def test_links_and_entries_larger_than_the_disk_are_rejected(entry_type, size, message, tmp_path):
    entry = tarfile.TarInfo("a.png")
    entry.type = entry_type
    entry.size = size
    entry.linkname = ".."
    (tmp_path / "bad.tar").write_bytes(entry.tobuf() + bytes(1024))
    with pytest.raises(UserError, match=message):
        extract_archive(tmp_path / "bad.tar", tmp_path / "output")


def test_layout_error_names_the_archive_and_keeps_its_hints(tmp_path):
    create_images(tmp_path / "data", "part{k}/{n}.jpg")
    archive = tmp_path / shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "data")
    with pytest.raises(UserError, match=r"packed\.zip, the directories part0") as error_info:
        read_annotations(archive)
    assert Setting("data.layout", "classes") in error_info.value.parts
