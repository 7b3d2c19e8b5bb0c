"""The labelling app's HTTP interface. Every request needs the token, and images are served by index only."""

import secrets
from collections.abc import Callable
from typing import Annotated, Literal

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse, Response
from pydantic import BaseModel, Field

from pipeline.common.errors import UserError
from pipeline.reporting.labelling import encode_preview, render_labelling_page
from pipeline.server.runner import run_server
from pipeline.server.security import SecurityMiddleware
from pipeline.services.labelling import views
from pipeline.services.labelling.session import ConflictError, LabellingSession

MAX_UPLOAD_BYTES = 64 * 2**20
_PREVIEW_SIZES = {"small": 360, "large": 2048}
_RESPONSE_HEADERS = {"Cache-Control": "no-store"}


def serve_session(session: LabellingSession, port: int, announce_url: Callable[[str], None]) -> None:
    """Serve on the loopback interface until the process is interrupted. Port 0 means any free port."""
    token = secrets.token_urlsafe(24)
    app = create_labelling_app(session, token)
    run_server(app, "127.0.0.1", port, lambda url: announce_url(f"{url}/?token={token}"))


def create_labelling_app(session: LabellingSession, token: str) -> FastAPI:
    project = session.project

    async def check_token(request: Request) -> None:
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
            raise HTTPException(403, "Invalid token. Open the address that `stagefit label` printed.")

    ImageIndex = Annotated[int, Field(ge=0, lt=len(project.samples))]

    class StatusRequest(BaseModel):
        indices: list[ImageIndex] = []
        """The images on the page, whose decisions are returned."""

    class DecisionRequest(StatusRequest):
        labels: Annotated[dict[ImageIndex, str], Field(min_length=1, max_length=views.MAX_QUEUE_LENGTH)]
        revision: int

    class UndoRequest(BaseModel):
        revision: int

    class QueueRequest(BaseModel):
        name: views.QueueName
        skipped: list[ImageIndex] = []
        class_name: str | None = None

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_token)])
    app.add_middleware(SecurityMiddleware)

    @app.exception_handler(UserError)
    def handle_user_error(request: Request, error: UserError) -> Response:
        return JSONResponse({"detail": str(error)}, 409 if isinstance(error, ConflictError) else 400)

    @app.get("/")
    def get_page() -> Response:
        page = render_labelling_page(project.run_path.name, project.task_name, project.description)
        return HTMLResponse(page, headers=_RESPONSE_HEADERS)

    @app.get("/images/{size}/{index}")
    def get_image(size: Literal["small", "large"], index: int) -> Response:
        if not 0 <= index < len(project.samples):
            raise HTTPException(404, f"There is no image {index}.")
        data_config = session.get_state().progress.config.data
        content = encode_preview(project.root / project.samples[index].path, _PREVIEW_SIZES[size], data_config)
        return Response(content, media_type="image/jpeg", headers=_RESPONSE_HEADERS)

    @app.post("/status")
    def get_status(body: StatusRequest) -> Response:
        return JSONResponse(views.describe_status(session, session.get_state(), body.indices))

    @app.post("/queue")
    def get_queue(body: QueueRequest) -> Response:
        state = session.wait_for_model()
        return JSONResponse(views.create_queue(session, state, body.name, body.skipped, body.class_name))

    @app.post("/decisions")
    def record_decision(body: DecisionRequest) -> Response:
        session.record_labels(body.labels, body.revision)
        return get_status(body)

    @app.post("/undo")
    def undo_decision(body: UndoRequest) -> Response:
        indices = session.undo_decision(body.revision)
        return JSONResponse(views.describe_batch(session, session.wait_for_model(), indices))

    @app.post("/train")
    def start_training(body: StatusRequest) -> Response:
        session.start_training()
        return get_status(body)

    @app.get("/report")
    def get_report() -> Response:
        report_path = session.finisher.get_finished_run_path() / "report.html"
        return HTMLResponse(report_path.read_bytes(), headers=_RESPONSE_HEADERS)

    @app.post("/predict")
    async def predict_image(request: Request) -> Response:
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_UPLOAD_BYTES:
                raise HTTPException(413, f"The file is over the limit of {MAX_UPLOAD_BYTES // 2**20} MiB.")
        return JSONResponse({"text": await run_in_threadpool(session.finisher.predict_image, bytes(content))})

    @app.post("/export/{format_name}")
    def create_export(format_name: str) -> Response:
        return Response(session.finisher.create_export_archive(format_name), media_type="application/zip")

    @app.post("/table")
    def get_table() -> Response:
        return Response(session.format_table(session.get_state()).text, media_type="text/csv")

    return app
