"""The scheduling of requests, and the upload timeout."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from serving import create_run
from starlette.exceptions import HTTPException
from starlette.requests import Request

import pipeline
from pipeline.common.parallel import CPU_COUNT
from pipeline.server.batching import DynamicBatcher
from pipeline.server.limits import RequestLimits
from pipeline.server.uploads import read_uploads


def test_first_image_runs_alone_and_queued_images_run_in_batches(tmp_path, monkeypatch):
    predictor = pipeline.load(create_run("single", tmp_path))
    batch_size = predictor.engine.batch_size
    images = [predictor.load_pixels(tiny.generate_image(0, index)) for index in range(1 + 10 * batch_size)]
    expected = predictor.outputs(images)
    calls = []
    infer_pixels = predictor.infer_pixels

    def record_call(pixels, unbatched):
        calls.append((len(pixels), unbatched))
        return infer_pixels(pixels, unbatched)

    async def send_requests(batcher):
        return await asyncio.gather(*(batcher.infer_pixels([pixels]) for pixels in images))

    monkeypatch.setattr(predictor, "infer_pixels", record_call)
    with ThreadPoolExecutor(CPU_COUNT) as executor:
        results = asyncio.run(send_requests(DynamicBatcher(predictor, executor)))
    assert calls == [(1, True)] + [(batch_size, False)] * 10
    np.testing.assert_allclose([result.outputs for (result,) in results], expected, atol=1e-6)


def test_failed_batch_raises_and_frees_its_cores(tmp_path):
    predictor = pipeline.load(create_run("single", tmp_path))
    pixels = predictor.load_pixels(tiny.generate_image(0, 0))

    async def send_requests(batcher):
        with pytest.raises(ValueError, match="reshape"):
            await batcher.infer_pixels([pixels[:1]])
        return await asyncio.wait_for(batcher.infer_pixels([pixels]), 30)

    with ThreadPoolExecutor(CPU_COUNT) as executor:
        assert len(asyncio.run(send_requests(DynamicBatcher(predictor, executor)))) == 1


def test_stalled_upload_gets_408():
    request = Request({"type": "http", "headers": []}, receive=lambda: asyncio.sleep(60))
    limits = RequestLimits(max_bytes=1, max_pixels=1, upload_timeout_seconds=0.01)
    with pytest.raises(HTTPException, match="408"):
        asyncio.run(read_uploads(request, limits, lambda resource, amount: None))
