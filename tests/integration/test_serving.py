"""`stagefit serve`, as a real process on loopback."""

import base64
import http.client
import io
import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image
from polling import wait_until
from serving import create_run, encode_image, start_server

import pipeline
from pipeline.server import schemas
from pipeline.server.security import check_api_key

API_KEY = "0123456789abcdef"
IMAGES = [encode_image(tiny.generate_image(index % 3, 100 + index)) for index in range(40)]
MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
FILE_PART = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n' + IMAGES[0] + b"\r\n"


@pytest.fixture(scope="module")
def single_run(tmp_path_factory):
    return create_run("single", tmp_path_factory.mktemp("serving"))


@pytest.fixture(scope="module")
def server(single_run):
    with start_server(
        single_run, "--max-megabytes", "1", "--max-megapixels", "1", "--allow-host", "line.test"
    ) as server:
        yield server


def start_upload(server, content, sent_byte_count):
    """Return a connection whose request is in flight, with the first bytes of its body sent."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/predict", content[:sent_byte_count], {"Content-Length": str(len(content))})
    return connection


@pytest.mark.parametrize("task_name", ["single", "multi", "number", "anomaly"])
def test_response_equals_predict_json(task_name, tmp_path):
    run_directory = create_run(task_name, tmp_path)
    names = ["a.png", "b é<i>.png"]
    for name, content in zip(names, IMAGES):
        (tmp_path / name).write_bytes(content)
    process = tiny.run_stagefit("predict", run_directory, *(tmp_path / name for name in names), "--json")
    expected = [record | {"path": name} for record, name in zip(json.loads(process.stdout), names, strict=True)]
    with start_server(run_directory) as server:
        files = [("files", (name, content)) for name, content in zip(names, IMAGES)]
        assert server.client.post("/predict", files=files).json() == expected
        assert server.client.post("/predict", content=IMAGES[0]).json() == [expected[0] | {"path": None}]
        description = server.client.get("/model").json()
        map_response = server.client.post("/predict?map=true&preview=true", content=IMAGES[0])
    schemas.Prediction.model_validate(expected[0])
    predictor = pipeline.load(run_directory)
    assert (description["task"], description["classes"]) == (task_name, predictor.classes)
    assert description["has_maps"] == (task_name == "anomaly")
    if description["has_maps"]:
        (record,) = map_response.json()
        np.testing.assert_array_equal(np.float32(record["map"]), predictor.predict_maps(IMAGES[0])[0])
        preview = Image.open(io.BytesIO(base64.b64decode(record["preview"].partition(",")[2])))
        np.testing.assert_array_equal(preview, predictor.load_pixels(IMAGES[0]))
    else:
        assert map_response.status_code == 422 and "has no map" in map_response.json()["detail"]


def test_concurrent_clients_each_get_their_own_answer(server, single_run):
    expected = [prediction.probability for prediction in pipeline.load(single_run).predict(IMAGES)]
    assert len(set(expected)) > 30
    with ThreadPoolExecutor(16) as executor:
        responses = list(executor.map(lambda content: server.client.post("/predict", content=content), IMAGES))
    assert [response.json()[0]["probability"] for response in responses] == pytest.approx(expected, abs=1e-6)
    records = server.client.post("/predict?top=1", files=[("files", content) for content in IMAGES]).json()
    assert [record["probability"] for record in records] == pytest.approx(expected, abs=1e-6)
    assert {len(record["top"]) for record in records} == {1}


@pytest.mark.parametrize(
    ("options", "status_code", "cause"),
    [
        ({"content": b""}, 422, "holds no image"),
        ({"content": b"not an image"}, 422, "supported format"),
        ({"content": IMAGES[0][:200]}, 422, "truncated"),
        ({"files": [("files", ("a.png", IMAGES[0])), ("files", ("b.png", b"x"))]}, 422, "'b.png'"),
        ({"files": {"image": IMAGES[0]}}, 422, "file field 'image'"),
        ({"files": {"files": (None, "a.png")}}, 422, "text field 'files'"),
        ({"content": IMAGES[0], "params": {"top": 0}}, 422, "parameter 'top'"),
        ({"content": b"x", "headers": MULTIPART_HEADERS}, 400, "Invalid multipart"),
        ({"content": FILE_PART * 2, "headers": MULTIPART_HEADERS}, 400, "closing boundary"),
        ({"content": bytes(10**6 + 1)}, 413, "1,000,000 bytes"),
        ({"content": [bytes(10**5)] * 11}, 413, "1,000,000 bytes"),
        ({"content": encode_image(Image.new("1", (1001, 1000)))}, 413, "1 megapixels"),
        ({"files": [("files", IMAGES[0])] * 65}, 413, "64 files"),
        ({"content": IMAGES[0], "headers": {"Host": "other.test"}}, 400, "Host"),
        ({"content": IMAGES[0], "headers": {"Host": "localhost.other.test"}}, 400, "Host"),
        ({"content": IMAGES[0], "headers": {"Origin": "http://other.test"}}, 403, "Origin"),
        ({"content": IMAGES[0], "headers": {"Origin": "null"}}, 403, "Origin"),
    ],
)
def test_invalid_request_is_refused_with_its_cause(server, options, status_code, cause):
    response = server.client.post("/predict", **options)
    assert response.status_code == status_code
    assert cause in response.json()["detail"]


@pytest.mark.parametrize("host", ["localhost:9", "[::1]:9", "LINE.test"])
def test_allowed_host_is_answered(server, host):
    assert server.client.get("/model", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


def test_path_in_a_request_is_not_read(server, tmp_path):
    image_path = tmp_path / "a.png"
    image_path.write_bytes(IMAGES[0])
    assert server.client.post("/predict", content=str(image_path)).status_code == 422
    assert server.client.post("/predict", files={"files": (str(image_path), b"")}).status_code == 422


def test_oversized_body_is_refused_before_it_is_sent(server):
    with closing(start_upload(server, bytes(2 * 10**6), 1)) as connection:
        assert connection.getresponse().status == 413


@pytest.mark.parametrize(("request_count", "body_size", "resource"), [(64, 10, "requests"), (8, 10**6, "bytes")])
def test_overload_gets_503_and_ends_with_the_load(server, request_count, body_size, resource):
    def post_image():
        return server.client.post("/predict", content=IMAGES[0])

    with ExitStack() as stack:
        for _ in range(request_count):
            stack.enter_context(closing(start_upload(server, bytes(body_size), body_size - 1)))
            server.client.get("/health")
        # This probe fails at its first chunk, so it never holds capacity that an upload is about to reserve.
        probe = {"content": bytes(100), "headers": MULTIPART_HEADERS}
        wait_until(lambda: server.client.post("/predict", **probe).status_code == 503, timeout=30)
        response = post_image()
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert resource in response.json()["detail"]
        assert server.client.get("/health").json() == {"status": "ok"}
    wait_until(lambda: post_image().status_code == 200, timeout=30)


def test_sigterm_finishes_the_request_in_flight(single_run):
    with start_server(single_run) as server, closing(start_upload(server, IMAGES[0], 10)) as connection:
        expected = server.client.post("/predict", content=IMAGES[0]).json()
        server.process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        connection.send(IMAGES[0][10:])
        assert json.load(connection.getresponse()) == expected
        assert server.process.wait(30) == 0


def test_new_best_model_is_used_without_a_failed_request(tmp_path):
    run_directory = create_run("single", tmp_path)
    new_model_path = create_run("number", tmp_path) / "best.hdf5"
    with start_server(run_directory) as server:

        def post_until_switched(content):
            old_versions = set()
            deadline = time.monotonic() + 30
            while time.monotonic() < deadline:
                response = server.client.post("/predict", content=content).raise_for_status()
                if "value" in response.json()[0]:
                    return response.headers["Model-Version"] not in old_versions
                old_versions.add(response.headers["Model-Version"])
                time.sleep(0.01)
            return False

        with ThreadPoolExecutor(3) as executor:
            outcomes = executor.map(post_until_switched, IMAGES[:3])
            (run_directory / "best.hdf5").write_bytes(b"damaged")
            time.sleep(1)
            new_model_path.replace(run_directory / "best.hdf5")
            assert list(outcomes) == [True] * 3
        assert server.client.get("/model").json()["task"] == "number"


def test_api_key_guards_the_model_but_not_the_page(single_run):
    with start_server(single_run, "--api-key", API_KEY) as server:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert server.client.get("/model", headers=headers).status_code == 401
            assert server.client.post("/predict", content=IMAGES[0], headers=headers).status_code == 401
        headers = {"Authorization": f"Bearer {API_KEY}"}
        assert server.client.post("/predict", content=IMAGES[0], headers=headers).status_code == 200
        assert server.client.get("/model", headers=headers | {"Host": "other.test"}).status_code == 400
        assert [server.client.get(path).status_code for path in ("/", "/health")] == [200, 200]
        assert server.client.get("/openapi.json").json()["paths"]["/predict"]["post"]["security"]


@pytest.mark.parametrize(("host", "api_key"), [("0.0.0.0", None), ("::", None), ("", None), ("127.0.0.1", "short")])
def test_other_address_needs_a_strong_key(host, api_key):
    with pytest.raises(pipeline.UserError, match="API key"):
        check_api_key(host, api_key)
    check_api_key(host, API_KEY)


def test_port_in_use_is_a_user_error(server, single_run):
    process = tiny.run_stagefit("serve", single_run, "--host", "127.0.0.1", "--port", server.url.rpartition(":")[2])
    assert process.returncode == 2 and "--port 0" in process.stderr


def test_schemathesis_finds_no_server_error(server, tmp_path):
    executable = shutil.which("schemathesis", path=str(Path(sys.executable).parent))
    checks = "not_a_server_error,response_schema_conformance,status_code_conformance"
    options = ["--checks", checks, "--max-examples", "25", "--seed", "0", "--phases", "coverage,fuzzing"]
    command = [executable, "run", f"{server.url}/openapi.json", *options]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Tested: 3" in process.stdout
