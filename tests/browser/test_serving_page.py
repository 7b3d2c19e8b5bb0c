"""The page of `stagefit serve`, in Chromium."""

import chromium
import pytest
import tiny
from playwright.sync_api import expect
from serving import create_run, encode_image, start_server

import pipeline

API_KEY = "0123456789abcdef"
IMAGE = encode_image(tiny.generate_image(1, 100))
DROP_FILE = """([bytes, name]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
# The machine has no camera, so a canvas supplies the video stream.
REPLACE_CAMERA = """() => {
  navigator.mediaDevices.getUserMedia = async () => {
    const canvas = Object.assign(document.createElement("canvas"), { width: 64, height: 48 });
    setInterval(() => canvas.getContext("2d").fillRect(0, 0, 64, 48), 50);
    return (window.cameraStream = canvas.captureStream());
  };
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def page():
    with chromium.open_page(allows_loopback=True) as page:
        yield page


def drop_file(page, content, name):
    """Return the file's result, once it has an answer or an error."""
    page.evaluate(DROP_FILE, [list(content), name])
    result = page.locator(".result").first
    expect(result.locator(".answer")).not_to_have_text("Predicting…")
    return result


def test_key_upload_drop_and_camera(page, tmp_path):
    run_directory = create_run("single", tmp_path)
    (expected,) = pipeline.load(run_directory).predict(IMAGE)
    with start_server(run_directory, env={"STAGEFIT_API_KEY": API_KEY}) as server:
        page.goto(server.url)
        page.fill("#api-key", "wrong")
        page.click("text=Connect")
        expect(page.locator("#error")).to_have_text("That API key is wrong.")
        page.fill("#api-key", API_KEY)
        page.click("text=Connect")

        with page.expect_file_chooser() as chooser:
            page.click("#choose-files")
        chooser.value.set_files({"name": "<b>a.png", "mimeType": "image/png", "buffer": IMAGE})
        expect(page.locator(".answer")).to_have_text(expected.label)
        expect(page.locator(".path")).to_have_text("<b>a.png")
        expect(page.locator(".percentage").first).to_have_text(f"{expected.probability:.1%}")
        expect(page.locator(".familiar")).to_contain_text("Familiar:" if expected.familiar else "Unfamiliar:")
        expect(page.locator(".map")).to_be_hidden()

        expect(drop_file(page, b"text", "b.txt").locator(".answer")).to_contain_text("supported format")
        tiff_result = drop_file(page, encode_image(tiny.generate_image(1, 100), "TIFF"), "c.tif")
        assert tiff_result.locator(".original").get_attribute("src").startswith("data:image/png")

        page.evaluate(REPLACE_CAMERA)
        page.click("#start-camera")
        expect(page.locator("#camera")).to_have_js_property("videoWidth", 64)
        page.click("#capture-frame")
        expect(page.locator(".original").first).to_have_js_property("naturalWidth", 64)
        expect(page.locator(".familiar").first).to_contain_text("Unfamiliar:")
        page.click("#stop-camera")
        assert page.evaluate("cameraStream.active") is False
        assert chromium.fits_viewport(page)


@pytest.mark.parametrize("task_name", ["multi", "number", "anomaly"])
def test_answer_of_each_task(page, task_name, tmp_path):
    run_directory = create_run(task_name, tmp_path)
    (expected,) = pipeline.load(run_directory).predict(IMAGE)
    with start_server(run_directory) as server:
        page.goto(server.url)
        result = drop_file(page, IMAGE, "a.png")
        answer = result.locator(".answer").text_content()
        if task_name == "multi":
            assert answer == (", ".join(expected.labels) or "No label")
        elif task_name == "number":
            assert float(answer.split()[-1].replace(",", "")) == pytest.approx(expected.value, rel=0.01)
        else:
            assert answer == expected.label
            expect(result.locator(".detail")).to_contain_text(f"Score {expected.score:.3f}")
            expect(result.locator("canvas")).to_be_visible()
            expect(result.locator("canvas")).to_have_js_property("width", 32)
        assert chromium.fits_viewport(page)
