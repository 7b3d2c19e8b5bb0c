"""Symbolic links and limits in directory traversal."""

import pytest
from planted import create_images, read_annotations, write_file

from pipeline import UserError
from pipeline.data.readers import walk


def test_symlink_cycles_are_skipped_and_depth_is_limited(tmp_path):
    expected = create_images(tmp_path, "{c}/{n}.jpg")
    (tmp_path / "fern/up").symlink_to(tmp_path)
    (tmp_path / "fern/self").symlink_to("self")
    assert read_annotations(tmp_path) == expected
    write_file(tmp_path, "moss/" + "d/" * walk.MAX_DEPTH + "1.jpg")
    with pytest.raises(UserError, match="limit of 64 deep"):
        read_annotations(tmp_path)


def test_exponential_symlink_fanout_is_rejected(tmp_path):
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / f"{level}/{name}").symlink_to(f"../{level + 1}")
    with pytest.raises(UserError, match="limit of 100 times"):
        read_annotations(tmp_path / "0")
