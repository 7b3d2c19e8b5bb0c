"""`predict --watch`, as a real process."""

import json
import queue
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import tiny
from serving import create_run, encode_image

IMAGES = [encode_image(tiny.generate_image(index % 3, index)) for index in range(6)]


@contextmanager
def start_watcher(*arguments):
    """Yield a function that returns the file name in the next answer. At the end, no answer may be left."""
    command = [*tiny.COMMAND, "predict", *map(str, arguments), "--json"]
    lines = queue.Queue()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        reader = threading.Thread(target=lambda: list(map(lines.put, process.stdout)))
        reader.start()
        try:
            yield lambda: json.loads(lines.get(timeout=60))["path"].rpartition("/")[2]
        finally:
            process.send_signal(signal.SIGTERM)
            reader.join()
    assert process.returncode == 128 + signal.SIGTERM
    assert list(lines.queue) == []


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


def test_each_file_is_answered_once_across_a_restart(inbox, tmp_path):
    csv_path = tmp_path / "answers.csv"
    arguments = [create_run("single", tmp_path), "--watch", inbox, "--csv", csv_path, "--sort", inbox / "sorted"]
    (inbox / "a.png").write_bytes(IMAGES[0])
    with start_watcher(*arguments) as read_answer:
        assert read_answer() == "a.png"
        second_process = tiny.run_stagefit("predict", *arguments)
        assert second_process.returncode == 2 and "Another process is watching" in second_process.stderr
        (inbox / "b.png").write_bytes(IMAGES[1])
        assert read_answer() == "b.png"
    assert csv_path.read_bytes().startswith(b"path,")
    (inbox / "é.png").write_bytes(IMAGES[2])
    with start_watcher(*arguments) as read_answer:
        assert read_answer() == "é.png"
        (inbox / "a.png").write_bytes(IMAGES[3])
        assert read_answer() == "a.png"
    assert csv_path.read_bytes().startswith(b"\xef\xbb\xbfpath,")
    expected_paths = [str(inbox / name) for name in ("a.png", "b.png", "é.png", "a.png")]
    assert [row["path"] for row in tiny.read_csv_rows(csv_path)] == expected_paths
    assert sorted(tiny.read_file_contents(inbox / "sorted").values()) == sorted(IMAGES[:4])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports that a file is open for writing")
def test_incomplete_files_wait_until_they_are_complete(inbox, tmp_path):
    journal_path = tmp_path / "journal.jsonl"
    (inbox / "truncated.png").write_bytes(IMAGES[0][:200])
    (inbox / "renamed.png.part").write_bytes(IMAGES[1])
    with (
        start_watcher(create_run("single", tmp_path), inbox, "--watch", "--journal", journal_path) as read_answer,
        (inbox / "open.png").open("wb", buffering=0) as open_file,
    ):
        open_file.write(IMAGES[2])
        (inbox / "complete.png").write_bytes(IMAGES[3])
        assert read_answer() == "complete.png"
        open_file.close()
        (inbox / "truncated.png").write_bytes(IMAGES[0])
        (inbox / "renamed.png.part").rename(inbox / "renamed.png")
        assert {read_answer() for _ in range(3)} == {"open.png", "truncated.png", "renamed.png"}
    assert len(journal_path.read_text().splitlines()) == 5
