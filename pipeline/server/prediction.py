"""The prediction server: `POST /predict`, `GET /model`, `GET /health` and a page."""

import asyncio
import base64
import io
import socket
from collections.abc import AsyncIterator, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, FastAPI, Query, Request, Security
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer
from PIL import Image
from starlette.exceptions import HTTPException

from pipeline import __version__
from pipeline.common.logging import logger
from pipeline.common.parallel import CPU_COUNT
from pipeline.data.decode import ImageDecodeError, ImageTooLargeError, load_pixels
from pipeline.inference.predictor import Predictor
from pipeline.server import schemas
from pipeline.server.limits import AdmissionControl, RequestLimits
from pipeline.server.model_host import ModelHost
from pipeline.server.security import SecurityMiddleware
from pipeline.server.uploads import Upload, read_uploads
from pipeline.services.predict import DEFAULT_TOP_COUNT, serialize_prediction

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_PAGE_FILES = {
    "/": (_STATIC_DIRECTORY / "predict.html", "text/html"),
    "/predict.js": (_STATIC_DIRECTORY / "predict.js", "text/javascript"),
    "/predict_view.js": (_STATIC_DIRECTORY / "predict_view.js", "text/javascript"),
    "/predict.css": (_STATIC_DIRECTORY / "predict.css", "text/css"),
    "/page.css": (Path(__file__).parents[1] / "reporting/templates/page.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; form-action 'none'; base-uri 'none'",
    "Cache-Control": "no-cache",
}
_PUBLIC_PATHS = {*_PAGE_FILES, "/health", "/openapi.json"}


def create_prediction_app(
    model_host: ModelHost, limits: RequestLimits, api_key: str | None = None, allowed_hosts: Collection[str] = ()
) -> FastAPI:
    """Return the application. With `api_key`, this machine's own name is an allowed host too."""

    @asynccontextmanager
    async def watch_model_while_running(app: FastAPI) -> AsyncIterator[None]:
        watcher = asyncio.create_task(model_host.watch_model_file())
        yield
        watcher.cancel()

    app = FastAPI(
        title="stagefit",
        version=__version__,
        lifespan=watch_model_while_running,
        docs_url=None,  # both pages load scripts from another site
        redoc_url=None,
        exception_handlers={RequestValidationError: _report_invalid_parameter, Exception: _report_failure},
    )
    app.add_middleware(
        SecurityMiddleware,
        api_key=api_key,
        allowed_hosts=[*allowed_hosts, socket.gethostname()] if api_key else allowed_hosts,
        public_paths=_PUBLIC_PATHS,
    )
    # The middleware checks the key. This dependency only puts it in the OpenAPI description.
    key_description = [Security(HTTPBearer(auto_error=False))] if api_key else []
    app.include_router(_create_model_router(model_host, limits), dependencies=key_description)

    @app.get("/health", operation_id="get_health")
    async def get_health() -> schemas.Health:
        """Answer once the model is loaded, also under overload. It needs no API key."""
        return schemas.Health()

    for path in _PAGE_FILES:
        app.add_route(path, _get_page_file, include_in_schema=False)
    return app


def _create_model_router(model_host: ModelHost, limits: RequestLimits) -> APIRouter:
    router = APIRouter(responses=schemas.describe_errors(400, 401, 403))
    admission_control = AdmissionControl(limits)
    # Separate from the model's threads, so that an invalid image is refused without waiting for inference.
    image_executor = ThreadPoolExecutor(CPU_COUNT, "stagefit-decode")

    @router.post(
        "/predict",
        operation_id="predict_images",
        response_model=list[schemas.Prediction],
        responses=schemas.describe_errors(408, 413, 422, 503),
        openapi_extra={"requestBody": schemas.PREDICT_REQUEST_BODY},
    )
    async def predict_images(
        request: Request,
        top_count: Annotated[int, Query(alias="top", ge=1, description="Classes in `top`.")] = DEFAULT_TOP_COUNT,
        with_map: Annotated[bool, Query(alias="map", description="Add `map`, if the model `has_maps`.")] = False,
        with_preview: Annotated[bool, Query(alias="preview", description="Add `preview`.")] = False,
    ) -> JSONResponse:
        """Return a prediction for each image, in order. One invalid image fails the request."""
        loop = asyncio.get_running_loop()
        with admission_control.admit_request() as reserve:
            uploads = await read_uploads(request, limits, reserve)
            predictor, batcher, version = model_host.current
            if with_map and not predictor.has_maps:
                raise HTTPException(422, "Invalid parameter 'map': this model scores whole images, so it has no map.")
            images = await _decode_uploads(uploads, predictor, limits, image_executor)
            results = await batcher.infer_pixels(images)
            records = []
            for upload, pixels, result in zip(uploads, images, results):
                record = serialize_prediction(predictor.create_prediction(upload.name, result, top_count))
                if with_map and result.patch_map is not None:
                    record["map"] = result.patch_map.tolist()
                if with_preview:
                    record["preview"] = await loop.run_in_executor(image_executor, _encode_data_url, pixels)
                records.append(record)
            return JSONResponse(records, headers={"Model-Version": version})

    @router.get("/model", operation_id="describe_model")
    async def describe_model() -> schemas.ModelDescription:
        """Return the current model's task and classes, and the limits on a request."""
        model = model_host.current
        predictor = model.predictor
        return schemas.ModelDescription(
            version=model.version,
            task=predictor.task.name,
            classes=predictor.classes,
            thresholds=predictor.thresholds,
            backbone=predictor.config.model.backbone,
            input_size=predictor.config.data.shape,
            has_maps=predictor.has_maps,
            limits=limits,
        )

    return router


async def _decode_uploads(
    uploads: list[Upload], predictor: Predictor, limits: RequestLimits, executor: ThreadPoolExecutor
) -> list[np.ndarray]:
    """Return the model's input for each upload. The first invalid one raises, and cancels the rest."""

    def decode_upload(upload: Upload) -> np.ndarray:
        try:
            return load_pixels(upload.content, predictor.config.data, max_pixels=limits.max_pixels)
        except ImageDecodeError as error:
            name = "The body" if upload.name is None else f"The file {upload.name[:200]!r}"
            status_code = 413 if isinstance(error, ImageTooLargeError) else 422
            raise HTTPException(status_code, f"{name} cannot be used: {error}.") from None

    futures = [asyncio.wrap_future(executor.submit(decode_upload, upload)) for upload in uploads]
    try:
        return [await future for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _encode_data_url(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


async def _get_page_file(request: Request) -> FileResponse:
    file_path, media_type = _PAGE_FILES[request.scope["path"]]
    return FileResponse(file_path, headers=_PAGE_HEADERS, media_type=media_type)


async def _report_invalid_parameter(request: Request, error: Any) -> JSONResponse:
    problem = error.errors()[0]
    return JSONResponse({"detail": f"Invalid parameter {problem['loc'][-1]!r}: {problem['msg']}."}, 422)


async def _report_failure(request: Request, error: Exception) -> JSONResponse:
    logger.error(f"A request failed: {error!r}")
    return JSONResponse({"detail": "The request failed. The server's log has the cause."}, 500)
