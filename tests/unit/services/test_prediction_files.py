"""The files that `predict` writes: the CSV table, the sorted directories and the watch journal."""

import codecs

import pytest
import tiny

from pipeline import UserError
from pipeline.services import watching
from pipeline.services.prediction_csv import append_csv_row, replace_csv
from pipeline.services.sorting import ImageSorter
from pipeline.services.watching import FileVersion, Journal


@pytest.mark.parametrize("last_label", ["cat", "猫"])
def test_csv_has_a_byte_order_mark_unless_it_is_ascii(tmp_path, last_label):
    rows = [{"path": "a.png", "label": label} for label in ("ant", last_label, last_label)]
    with replace_csv(tmp_path / "replaced.csv") as write_row:
        for row in rows:
            write_row(row)
            append_csv_row(tmp_path / "appended.csv", row)
    mark = b"" if last_label.isascii() else codecs.BOM_UTF8
    expected = mark + f"path,label\na.png,ant\na.png,{last_label}\na.png,{last_label}\n".encode()
    assert list(tiny.read_file_contents(tmp_path).values()) == [expected, expected]


def test_row_with_other_columns_is_not_appended(tmp_path):
    append_csv_row(tmp_path / "a.csv", {"path": "a.png", "label": "ant"})
    with pytest.raises(UserError, match="other columns"):
        append_csv_row(tmp_path / "a.csv", {"path": "b.png", "value": 1})


@pytest.mark.parametrize("link", [False, True])
@pytest.mark.parametrize("name", ["image.png", "image (2).png", "x" * 240 + ".png"], ids=["plain", "indexed", "long"])
def test_repeated_sort_adds_only_the_new_files(tmp_path, name, link):
    for indices in ([5, 6, 7], [1, 2], [3]):
        for index in indices:
            (tmp_path / f"new/{index}").mkdir(parents=True)
            (tmp_path / f"new/{index}" / name).write_text(str(index))
        sorter = ImageSorter(tmp_path / "sorted", ["cat"], link)
        for image_path in sorted(tmp_path.glob("new/*/*")):
            sorter.add_image(image_path, ["cat"], True)
    assert sorted(tiny.read_file_contents(tmp_path / "sorted").values()) == [b"1", b"2", b"3", b"5", b"6", b"7"]


def test_journal_survives_a_partial_line_and_drops_removed_files(tmp_path, monkeypatch):
    journal_path = tmp_path / "journal"
    version = FileVersion(1, 2)
    image_paths = [tmp_path / name for name in ("a\n.png", "b.png", "c.png")]
    for image_path in image_paths:
        Journal(journal_path).record_answer(image_path, version)
        with journal_path.open("a") as file:
            file.write('["d.png", 1')
    journal = Journal(journal_path)
    journal.prune_entries(image_paths[:1])
    assert all(journal.has_answer(image_path, version) for image_path in image_paths)
    monkeypatch.setattr(watching, "_MAX_STALE_ENTRY_COUNT", 1)
    journal.prune_entries(image_paths[:1])
    assert [Journal(journal_path).has_answer(path, version) for path in image_paths] == [True, False, False]


def test_another_file_is_not_used_as_a_journal(tmp_path):
    (tmp_path / "labels.csv").write_text("path,label\n")
    with pytest.raises(UserError, match="not a journal"):
        Journal(tmp_path / "labels.csv")
    assert (tmp_path / "labels.csv").read_text() == "path,label\n"
