import shutil
from contextlib import contextmanager

import labelling_app
import pytest
import tiny
from fastapi.testclient import TestClient
from polling import wait_until

from pipeline import UserError
from pipeline.data.spreadsheet import parse_csv
from pipeline.server.labelling import create_labelling_app
from pipeline.services.labelling.session import open_session

OVERRIDES = labelling_app.SET_OPTIONS[1::2]
TOKEN = "secret"


@pytest.fixture
def images(tmp_path):
    return labelling_app.write_unlabelled_images(tmp_path / "photos", 12)


@contextmanager
def open_client(run, source=None, overrides=OVERRIDES, **options):
    """Yield a session whose features are complete, and a client of its app."""
    with open_session(run, source, None, overrides, **options) as session:

        def is_ready():
            state = session.get_state()
            assert not state.error
            return state.analysis.ranking and len(state.analysis.ranking.novelties) == len(session.project.samples)

        wait_until(is_ready, timeout=120)
        client = TestClient(create_labelling_app(session, TOKEN), "http://127.0.0.1:8000")
        client.params = {"token": TOKEN}
        yield session, client


def post_labels(session, client, label_by_path, revision=None):
    index_by_path = {sample.path: index for index, sample in enumerate(session.project.samples)}
    labels = {index_by_path[path]: label for path, label in label_by_path.items()}
    revision = session.get_state().revision if revision is None else revision
    return client.post("/decisions", json={"labels": labels, "revision": revision})


def get_table_labels(client):
    return {row["path"].rpartition("/")[2]: row["label"] for row in parse_csv(client.post("/table").text)}


def train_and_wait(session, client):
    assert client.post("/train", json={}).status_code == 200
    wait_until(lambda: session.finisher.get_status().state != "running", timeout=120)
    status = session.finisher.get_status()
    assert status.state == "finished", status.log
    return session.finisher.get_finished_run_path()


def test_every_route_needs_the_token_and_only_listed_images_are_served(images, tmp_path):
    with open_client(tmp_path / "run", images) as (_, client):
        assert [client.get(f"/images/small/{index}").status_code for index in (0, 36, -1)] == [200, 404, 404]
        assert client.get("/images/small/..%2F..%2Frun.json").status_code == 404
        assert client.post("/decisions", json={"labels": {36: "a"}, "revision": 0}).status_code == 422
        for token in ("", "other", "é"):
            client.params = {"token": token}
            for route in client.app.routes:
                (method,) = route.methods
                path = route.path.format(size="small", index=0, format_name="onnx")
                assert client.request(method, path).status_code == 403, path


def test_a_stale_tab_cannot_overwrite_or_undo_and_invalid_names_are_refused(images, tmp_path):
    with open_client(tmp_path / "run", images) as (session, client):
        post_labels(session, client, {"00.png": "Ant"})
        assert post_labels(session, client, {"00.png": "bee"}, revision=0).status_code == 409
        assert client.post("/undo", json={"revision": 0}).status_code == 409
        assert post_labels(session, client, {"01.png": " ant "}, revision=0).status_code == 200
        for name in (" ", "a\nb", "x" * 201):
            assert post_labels(session, client, {"02.png": name}).status_code == 400
        assert get_table_labels(client) == {"00.png": "Ant", "01.png": "Ant"}
        assert "two different labels" in client.post("/train", json={}).json()["detail"]
        with pytest.raises(UserError, match="Another `stagefit label`"), open_session(tmp_path / "run"):
            pass


def test_labels_survive_a_torn_line_and_a_move_but_never_pass_to_another_file(images, tmp_path):
    with open_client(tmp_path / "run", images) as (session, client):
        post_labels(session, client, {"00.png": "ant", "10.png": "bee"})
    with (tmp_path / "run/labelling/decisions.jsonl").open("a") as file:
        file.write('{"rows": [{"pa')
    (tmp_path / "moved").mkdir()
    for name in ("photos", "run"):
        shutil.move(tmp_path / name, tmp_path / "moved")
    tiny.generate_image(2, 99, side=30).save(tmp_path / "moved/photos/10.png")
    (tmp_path / "moved/photos/broken.png").write_bytes(b"no image")
    with open_client(tmp_path / "moved/run") as (session, client):
        warnings = post_labels(session, client, {"20.png": "cat"}).json()["warnings"]
        assert ["broken.png" in warnings[0], "10.png" in warnings[1]] == [True, True]
    with open_client(tmp_path / "moved/run") as (session, client):
        assert get_table_labels(client) == {"00.png": "ant", "20.png": "cat"}


def test_bad_arguments_are_refused_and_nothing_is_written(images, tmp_path):
    (tmp_path / "empty").mkdir()
    with open_session(tmp_path / "used", images, None, OVERRIDES):
        pass
    for run, source, cause in (
        (images / "run", images, "inside the data"),
        (tmp_path / "run", None, "needs IMAGES"),
        (tmp_path / "run", tmp_path / "empty", "Found no"),
        (images.parent, images, "not a run directory"),
        (tmp_path / "used", tmp_path / "empty", "holds the labels of"),
    ):
        with pytest.raises(UserError, match=cause), open_session(run, source):
            pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "photos", "used"]


def test_partly_labelled_images_show_a_wrong_label_and_are_trained_twice_with_their_names(images, tmp_path):
    tiny.write_classes(images, ["ant", "bee"], range(20, 32))
    tiny.generate_image(0, 99).save(images / "bee/wrong.png")
    with open_client(tmp_path / "run", images, [*OVERRIDES, "data.rename={ant: emmet}"]) as (session, client):
        assert (len(session.project.samples), len(session.project.initial_labels)) == (61, 25)
        item = client.post("/queue", json={"name": "issues"}).json()["items"][0]
        assert (item["path"], item["label"], item["suggestedLabel"]) == ("bee/wrong.png", "bee", "emmet")
        train_and_wait(session, client)
        names = ["NA", "a, b", "c|d", "007"]
        post_labels(session, client, {f"2{index}.png": names[index % 4] for index in range(12)})
        post_labels(session, client, {"bee/wrong.png": "(exclude)"})
        rows = tiny.read_csv_rows(train_and_wait(session, client) / "split.csv")
        assert (len(rows), {row["label"].lstrip("'") for row in rows}) == (36, {"emmet", "bee", *names})


def test_a_trained_run_is_extended_in_a_new_run_and_stays_as_it_was(data_directory, tmp_path):
    settings = dict(override.split("=") for override in OVERRIDES)
    run = tiny.train_run(data_directory, tmp_path / "run", settings, evaluate=True).run
    (tmp_path / "new").mkdir()
    tiny.generate_image(1, 99).save(new_path := tmp_path / "new/a.png")
    checkpoint_bytes = (run / "last.hdf5").read_bytes()
    with open_client(run, None, []) as (session, client):
        assert client.post("/queue", json={"name": "next"}).json()["items"] == []
    with open_client(run, tmp_path / "new", []) as (session, client):
        (item,) = client.post("/queue", json={"name": "next"}).json()["items"]
        assert item["suggestedLabel"] == "bee"
        post_labels(session, client, {item["path"]: "bee"})
    (tmp_path / "other").mkdir()
    with open_client(run, tmp_path / "other", []) as (session, client):
        rows = tiny.read_csv_rows(train_and_wait(session, client) / "split.csv")
    assert {row["path"]: row["label"] for row in rows}[str(new_path)] == "bee"
    assert (run / "last.hdf5").read_bytes() == checkpoint_bytes


@pytest.mark.parametrize(("task", "labels"), [("multi", ["", "a", "a|b"]), ("number", ["-1.5", "0.0", "2.0"])])
def test_other_tasks_get_suggestions_and_an_estimate_and_train(images, tmp_path, task, labels):
    with open_client(tmp_path / "run", images, [*OVERRIDES, f"task={task}"]) as (session, client):
        paths = [sample.path for sample in session.project.samples[:-3]]
        post_labels(session, client, {path: labels[int(path[0])] for path in paths})
        wait_until(lambda: session.get_state().analysis.revision == 1, timeout=120)
        queue = client.post("/queue", json={"name": "next"}).json()
        assert "isBatch" not in queue
        assert "spot checks." in queue["status"]["estimate"]
        assert [item["suggestedLabel"] is not None for item in queue["items"]] == [True] * 3
        assert len(tiny.read_csv_rows(train_and_wait(session, client) / "split.csv")) == len(paths)


def test_the_table_keeps_declared_groups_together_and_tests_on_the_spot_checks(tmp_path):
    images = labelling_app.write_unlabelled_images(tmp_path / "photos", 40)
    for index, path in enumerate(sorted(images.iterdir())):
        path.rename(images / f"{path.name[0]}-{index // 2}_{index}.png")
    with open_client(tmp_path / "run", images, [*OVERRIDES, "data.group_pattern=^(.*)_"]) as (session, client):
        samples = session.project.samples
        check_indices = sorted(session.reserved_indices)[:15]
        other_indices = set(range(120)) - session.reserved_indices
        paths = [samples[index].path for index in [*check_indices, *other_indices]]
        post_labels(session, client, {path: "abc"[int(path[0])] for path in paths})
        rows = parse_csv(client.post("/table").text)
    test_groups = {row["group"] for row in rows if row["split"] == "test"}
    assert test_groups == {samples[index].group for index in check_indices}
    assert test_groups.isdisjoint(row["group"] for row in rows if row["split"] != "test")
