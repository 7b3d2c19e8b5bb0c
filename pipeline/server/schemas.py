"""The OpenAPI description of the prediction server's requests and responses."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from pipeline.server.limits import RequestLimits


class ClassProbability(BaseModel):
    label: str
    probability: float


class Prediction(BaseModel):
    """An element of `stagefit predict --json`. The keys of other tasks are absent."""

    model_config = ConfigDict(extra="forbid")

    path: str | None = Field(description="The uploaded file's name. Null for a plain body.")
    label: str = Field(description="The answer, as a label table would hold it.")
    probability: float | None = Field(description="That the whole label is correct. Null for a number or an anomaly.")
    top: list[ClassProbability]
    familiar: bool | None = Field(description="Whether the image is like the training images.")
    labels: list[str] | None = Field(None, description="For a model with several labels.")
    value: float | None = Field(None, description="For a model of a number.")
    typical_error: float | None = Field(None, description="For a model of a number, in its units.")
    score: float | None = Field(None, description="For an anomaly model, from 0 to 1. It is not a probability.")
    threshold: float | None = Field(None, description="The threshold that decided the answer, if one did.")
    map: list[list[float]] | None = Field(None, description="Rows of patch scores, positive at a defect.")
    preview: str | None = Field(None, description="The model's input, which `map` covers, as a PNG data URL.")


class ModelDescription(BaseModel):
    version: str = Field(description="The model file's modification time. Predictions have it in `Model-Version`.")
    task: str
    classes: list[str]
    thresholds: dict[str, float] = Field(description="By class, the output from which it is predicted.")
    backbone: str
    input_size: tuple[int, int] = Field(description="Height and width, in pixels.")
    has_maps: bool
    limits: RequestLimits


class Health(BaseModel):
    status: str = "ok"


class Error(BaseModel):
    detail: str = Field(description="The cause.")


_FILE_SCHEMA = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
_FORM_SCHEMA = {
    "type": "object",
    "properties": {"files": {"type": "array", "items": _FILE_SCHEMA, "minItems": 1}},
    "required": ["files"],
    "additionalProperties": False,
}
PREDICT_REQUEST_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": _FILE_SCHEMA}, "multipart/form-data": {"schema": _FORM_SCHEMA}},
}
_ERROR_DESCRIPTIONS = {
    400: "The Host header or the multipart body is invalid.",
    401: "The API key is missing or wrong.",
    403: "The request comes from another origin.",
    408: "The body arrived too slowly.",
    413: "The request is over a limit on bytes, pixels or files.",
    422: "An image or a parameter is invalid.",
    503: "The server is overloaded. Retry after `Retry-After` seconds.",
}


def describe_errors(*status_codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": Error, "description": _ERROR_DESCRIPTIONS[code]} for code in status_codes}
