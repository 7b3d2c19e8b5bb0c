"""The web export, served by a static file server and run in Chromium."""

import base64
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import chromium
import numpy as np
import pytest
import tiny
from PIL import ExifTags, Image
from playwright.sync_api import expect
from serving import create_run, encode_image

from pipeline.common.errors import UserError
from pipeline.config import DataConfig
from pipeline.data.decode import describe_preprocessing, load_pixels
from pipeline.graph.backends.onnx import serialize_onnx
from pipeline.inference.predictor import Predictor
from pipeline.services.export import export_model
from pipeline.services.exporting.outputs import lower_export_graph
from pipeline.services.exporting.web import write_web_export
from pipeline.tasks.single_label import SingleLabel

PREDICT_FILES = """async (files) => {
  const model = await (await import("./stagefit.js")).loadModel();
  return Promise.all(files.map((file) => model.predict(new Blob([Uint8Array.fromBase64(file)]))));
}"""
LOAD_PIXELS = """async ([files, description]) => {
  const { loadPixels } = await import("./preprocessing.js");
  const blobs = files.map((file) => new Blob([Uint8Array.fromBase64(file)]));
  const images = await Promise.all(blobs.map((blob) => loadPixels(blob, description)));
  return images.map((image) => new Uint8Array(image.data).toBase64());
}"""
DECODE_OUTPUTS = """async ([rows, description]) => {
  const { decodeOutputs } = await import("./stagefit.js");
  return rows.map((row) => decodeOutputs(row, JSON.parse(description)));
}"""
REPLACE_CAMERA = """() => {
  navigator.mediaDevices.getUserMedia = async () => {
    const canvas = Object.assign(document.createElement("canvas"), { width: 64, height: 48 });
    setInterval(() => canvas.getContext("2d").fillRect(0, 0, 64, 48), 50);
    return canvas.captureStream();
  };
}"""

expect.set_options(timeout=30_000)


class SilentHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def page():
    with chromium.open_page(allows_loopback=True) as page:
        yield page


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("site")


@pytest.fixture(scope="module")
def open_export(page, site_directory, tmp_path_factory):
    """Yield a function that opens the export of a task's model in `page`, and returns the model's predictor."""
    run_directories = {}

    def open_task_export(task_name):
        if task_name not in run_directories:
            run_directories[task_name] = create_run(task_name, tmp_path_factory.mktemp("run"))
            export_run(run_directories[task_name], site_directory / task_name)
        url = f"http://127.0.0.1:{server.server_port}/{task_name}/"
        if page.url != url:
            page.goto(url)
        return Predictor(run_directories[task_name])

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SilentHandler, directory=site_directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield open_task_export
        server.shutdown()


def export_run(run_directory, output_directory):
    """Export the anomaly model with `export_model`. The others skip its verification, which runs Keras and is slow."""
    predictor = Predictor(run_directory)
    if predictor.has_maps:
        export_model(run_directory, "web", False, output_directory, None)
        return
    metadata = predictor.describe_outputs() | describe_preprocessing(predictor.config.data)
    metadata["flip"] = predictor.config.predict.flip
    onnx_content = serialize_onnx(lower_export_graph(predictor, familiar=predictor.task.name == "single"))
    write_web_export(output_directory, onnx_content, metadata)


def create_photo(index, image_format):
    """Return a file whose size and EXIF orientation depend on `index`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = index % 8 + 1
    image = tiny.generate_image(index % 3, index).resize((41 + 13 * index, 35 + 10 * index))
    return encode_image(image, image_format, exif=exif, lossless=True, method=0, compress_level=1)


def encode_files(files):
    return [base64.b64encode(content).decode() for content in files]


def compute_pixel_errors(page, files, config):
    results = page.evaluate(LOAD_PIXELS, [encode_files(files), describe_preprocessing(config)])
    actual = np.array([list(base64.b64decode(result)) for result in results]).reshape(-1, *config.shape, 4)
    return np.abs(actual[..., :3] - [load_pixels(content, config) for content in files])


@pytest.mark.parametrize("task_name", ["multi", "number", "anomaly", "single"])
def test_answers_match_predict(page, open_export, task_name):
    predictor = open_export(task_name)
    files = [create_photo(index, ("JPEG", "PNG", "WEBP")[index % 3]) for index in range(24)]
    predictions = page.evaluate(PREDICT_FILES, encode_files(files))
    low, high = predictor.describe_outputs().get("range", (0, 1))
    for index, (actual, expected) in enumerate(zip(predictions, predictor.predict(files), strict=True)):
        tolerance = (high - low) * (1e-4 if index % 3 else 0.02)  # scaled JPEG decoding is approximated
        if task_name != "number":
            assert actual["label"] == expected.label
        assert actual.get("labels") == expected.labels
        for field in ("probability", "value", "typical_error", "score", "threshold"):
            assert actual.get(field) == pytest.approx(getattr(expected, field), abs=tolerance)
        assert actual["familiar"] == (expected.familiar if task_name == "single" else None)
    if predictor.has_maps:
        np.testing.assert_allclose(predictions[1]["map"], predictor.predict_maps(files[1])[0], atol=1e-3)


def test_flip_averages_the_mirrored_image(page, open_export):
    predictor = open_export("number")
    content = create_photo(1, "PNG")
    (expected,) = Predictor(predictor.path, {"predict.flip": True}).predict(content)
    assert expected.value != pytest.approx(predictor.predict(content)[0].value, rel=1e-5)
    script = PREDICT_FILES.replace("return", "model.description.flip = true; return")
    assert page.evaluate(script, encode_files([content]))[0]["value"] == pytest.approx(expected.value, rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 16},
        {"size": (32, 45), "resize": "crop", "resize_to": 37, "interpolation": "bilinear"},
        {"size": (45, 32), "resize": "pad", "crop": (0.1, 0.25, 0.5, 0.9)},
        {"size": 33, "resize_to": 40, "interpolation": "nearest", "crop": (0.3, 0, 1, 0.5)},
    ],
)
def test_lossless_pixels_match_load_pixels(page, open_export, settings):
    open_export("single")
    files = [create_photo(index, ("PNG", "WEBP")[index // 8]) for index in range(16)]
    assert compute_pixel_errors(page, files, DataConfig(**settings)).max() == 0


def test_jpeg_and_transparent_pixels_are_close_to_load_pixels(page, open_export):
    open_export("single")
    transparent_image = tiny.generate_image(0, 0, 256)
    transparent_image.putalpha(Image.linear_gradient("L"))
    files = [encode_image(transparent_image), *(create_photo(index, "JPEG") for index in range(0, 24, 3))]
    assert compute_pixel_errors(page, files, DataConfig(size=32)).mean((1, 2, 3)).max() < 1.5


def test_16_bit_file_is_refused_if_it_needs_scaling(page, open_export):
    open_export("single")
    content = encode_image(Image.new("I;16", (40, 40), 4095))
    assert compute_pixel_errors(page, [content], DataConfig(size=32)).max() <= 1
    with pytest.raises(Exception, match="bit_depth 12"):
        compute_pixel_errors(page, [content], DataConfig(size=32, bit_depth=12))


@pytest.mark.parametrize("thresholds", [{"__proto__": 0.2}, {"__proto__": 0.6, "constructor": 0.5, "c": 0.7}])
def test_thresholds_and_output_offset(page, open_export, thresholds):
    open_export("single")
    task = SingleLabel(classes=["__proto__", "constructor", "c"])
    rows = np.random.default_rng(0).dirichlet([1, 1, 1], 50)
    description = {"task": "single", "classes": task.classes, "thresholds": thresholds}
    predictions = page.evaluate(DECODE_OUTPUTS, [rows.tolist(), json.dumps(description)])
    assert [prediction["label"] for prediction in predictions] == task.decode_answers(rows, thresholds)

    description = {"task": "number", "output_offset": 1e9, "typical_error": None}
    assert page.evaluate(DECODE_OUTPUTS, [[[0.25]], json.dumps(description)])[0]["value"] == 1_000_000_000.25


def test_upload_and_camera(page, open_export, site_directory):
    predictor = open_export("single")
    content = create_photo(5, "PNG")
    (expected,) = predictor.predict(content)
    description = json.loads((site_directory / "single/model.json").read_text())
    description["classes"] = [f"<b>{name}" for name in description["classes"]]
    with page.route("**/model.json", lambda route: route.fulfill(json=description)):
        page.reload()
        with page.expect_file_chooser() as chooser:
            page.click("#choose-files")
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": content})
    expect(page.locator(".answer")).to_have_text(f"<b>{expected.label}")
    expect(page.locator(".percentage").first).to_have_text(f"{expected.probability:.1%}")
    page.set_input_files("#file-input", {"name": "b.txt", "mimeType": "text/plain", "buffer": b"text"})
    expect(page.locator(".answer").first).to_contain_text("cannot decode")

    page.evaluate(REPLACE_CAMERA)
    page.click("#start-camera")
    expect(page.locator("#camera")).to_have_js_property("videoWidth", 64)
    page.click("#capture-frame")
    (expected,) = predictor.predict(Image.new("RGB", (64, 48)))
    expect(page.locator(".answer").first).to_have_text(f"<b>{expected.label}")
    expect(page.locator(".original").first).to_have_js_property("naturalWidth", 64)
    assert chromium.fits_viewport(page)


def test_export_holds_no_path_or_image_name(open_export, site_directory):
    open_export("anomaly")
    for path in (site_directory / "anomaly").glob("*.*"):
        content = path.read_bytes()
        assert not any(text.encode() in content for text in (str(site_directory.parent), "normal_images", "0_0.png"))


@pytest.mark.parametrize(
    ("npm_script", "message"),
    [(None, "Install Node.js"), ("echo offline >&2; exit 1", "status 1:\noffline"), ("echo > a.tgz", "has the hash")],
)
def test_unavailable_runtime_is_reported(tmp_path, monkeypatch, npm_script, message):
    if npm_script:
        (tmp_path / "npm").write_text(f"#!/bin/sh\n{npm_script}\n")
        (tmp_path / "npm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path / "cache"))
    with pytest.raises(UserError, match=message):
        write_web_export(tmp_path / "web", b"", {})
    assert not (tmp_path / "web").exists()
