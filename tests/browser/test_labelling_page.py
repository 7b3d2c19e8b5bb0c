import json
import shlex
import zipfile

import chromium
import httpx
import labelling_app
import pytest
import tiny
from labelling_app import CLASS_NAMES, SET_OPTIONS
from playwright.sync_api import expect

from pipeline.data.spreadsheet import parse_csv

TIMEOUT_MILLISECONDS = 90_000


@pytest.fixture(scope="module")
def page():
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with chromium.open_page(allows_loopback=True) as page:
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        yield page


def wait_until_idle(page):
    page.wait_for_selector("#cards:not([aria-busy])", state="attached")


def open_app(page, url):
    """Open the page once every image has features."""
    page.goto(url)
    expect(page.locator("#label-count")).to_contain_text("labelled")
    expect(page.locator("#extraction")).to_be_hidden()
    page.reload()
    expect(page.locator("#label-count")).to_contain_text("labelled")


def list_selected_paths(page):
    return page.locator("#cards [aria-current] .path").all_text_contents()


def make_decision(page):
    """Give the selected images of one class their true label, and return the labels by path."""
    selected_paths = list_selected_paths(page)
    paths = [path for path in selected_paths if path[0] == selected_paths[0][0]]
    if paths != selected_paths:
        for path in paths:
            page.locator(f'#cards img[alt="{path}"]').click()
    class_name = CLASS_NAMES[int(paths[0][0])]
    page.keyboard.press("n")
    page.keyboard.type(class_name)
    page.keyboard.press("Enter")
    wait_until_idle(page)
    return dict.fromkeys(paths, class_name)


def download_file(page, button_name):
    with page.expect_download() as download:
        page.get_by_role("button", name=button_name).click()
    return download.value.path()


def test_unlabelled_photos_become_a_downloaded_export_although_the_server_is_killed(page, tmp_path):
    images = labelling_app.write_unlabelled_images(tmp_path / "my photos", 24)
    contents = tiny.read_file_contents(images)
    run = tmp_path / "run"
    labels = {}
    with labelling_app.run_app(images, "--run", run, *SET_OPTIONS) as url:
        open_app(page, url)
        for _ in range(3):
            labels |= make_decision(page)
        assert len(labels) > 3
        make_decision(page)
        page.keyboard.press("u")
        wait_until_idle(page)
        assert page.locator("#label-count").inner_text() == f"{len(labels)} of 72 labelled"
    page.keyboard.press("x")
    wait_until_idle(page)
    assert "not running" in page.locator("#error").inner_text()
    assert page.locator("#cards .excluded").count() == 0

    with labelling_app.run_app("--run", run) as url:
        open_app(page, url)
        assert page.locator("#label-count").inner_text() == f"{len(labels)} of 72 labelled"
        check_paths = set()
        while list_selected_paths(page):
            if page.locator("#description").inner_text().startswith("Spot check"):
                assert page.locator("#cards .label-line").count() == 0
                check_paths.add(list_selected_paths(page)[0])
            labels |= make_decision(page)
        expect(page.locator("#estimate")).to_contain_text("spot checks.")
        assert page.locator("#class-counts button").all_text_contents() == ["<b>bee24", "=cat24", "ant24"]
        assert (page.locator("b").count(), chromium.fits_viewport(page)) == (0, True)

        page.keyboard.press("s")
        rows = parse_csv(download_file(page, "Download the labels").read_text("utf-8"))
        assert {row["path"]: row["label"] for row in rows} == {str(images / path): labels[path] for path in labels}
        page.get_by_role("button", name="Train", exact=True).click()
        expect(page.locator("#training-summary")).not_to_contain_text("Train a model")
        expect(page.locator("#train")).to_be_enabled()
        assert page.locator("#results").is_visible(), page.locator("#training-log").text_content()
        test_paths = {row["path"] for row in tiny.read_csv_rows(run / "split.csv") if row["split"] == "test"}
        assert test_paths >= {str(images / path) for path in check_paths}
        with page.expect_popup() as popup:
            page.get_by_role("link", name="Open the report").click()
        expect(popup.value.locator("h1")).to_contain_text("run")
        tiny.generate_image(0, 99).save(tmp_path / "new.png")
        page.locator("#trial-file").set_input_files(tmp_path / "new.png")
        expect(page.locator("#trial-answer")).to_contain_text("ant")
        with zipfile.ZipFile(download_file(page, "Download the model")) as archive:
            assert archive.read("model.tflite")[4:8] == b"TFL3"
            assert json.loads(archive.read("model.tflite.json"))["classes"] == sorted(CLASS_NAMES)
        _, *arguments = shlex.split(page.locator("#command").text_content())

    arguments[arguments.index("--run") + 1] = tmp_path / "pasted"
    assert tiny.run_stagefit(*arguments).returncode == 0
    assert tiny.are_weights_equal(
        tiny.read_weights(run / "best.hdf5"), tiny.read_weights(tmp_path / "pasted/best.hdf5")
    )
    assert tiny.read_file_contents(images) == contents


def test_a_second_tab_shows_the_decisions_of_the_first_and_does_not_overwrite_them(page, tmp_path):
    images = labelling_app.write_unlabelled_images(tmp_path / "photos", 12)
    with labelling_app.run_app(images, "--run", tmp_path / "run", *SET_OPTIONS) as url:
        open_app(page, url)
        with page.expect_popup() as popup:
            page.evaluate("open(location.href)")
        second_page = popup.value
        expect(second_page.locator("#cards [aria-current]").first).to_be_visible()
        labels = make_decision(page)
        expect(second_page.locator("#cards .decision:not(:empty)")).to_have_count(len(labels))
        second_page.keyboard.press("x")
        wait_until_idle(second_page)
        second_page.close()
        page.reload()
        expect(page.locator("#label-count")).to_have_text(f"{len(labels)} of 36 labelled")
    assert len((tmp_path / "run/labelling/decisions.jsonl").read_text().splitlines()) == 1


def test_the_server_refuses_a_foreign_host_or_origin(tmp_path):
    images = labelling_app.write_unlabelled_images(tmp_path / "photos", 2)
    with labelling_app.run_app(images, "--run", tmp_path / "run", *SET_OPTIONS) as url:
        assert url.startswith("http://127.0.0.1:")
        status_url = url.replace("/?", "/status?")
        header_sets = [{}, {"Host": "other.invalid"}, {"Origin": "http://other.invalid"}, {"Origin": "null"}]
        responses = [
            httpx.post(status_url, json={}, headers=headers, trust_env=False, timeout=60) for headers in header_sets
        ]
        assert [response.is_success for response in responses] == [True, False, False, False]
