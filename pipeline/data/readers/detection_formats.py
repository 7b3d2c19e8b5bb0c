"""Image-level labels from the annotation formats of object detection: COCO and YOLO."""

import json
import posixpath
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from pipeline.common.errors import UserError
from pipeline.config.loading import parse_yaml
from pipeline.data.readers.walk import get_basename, get_parent

_YOLO_LINE_PATTERN = re.compile(r"(\d+)(?:\s+-?[\d.]+(?:e-?\d+)?){4,}")
_YOLO_LABEL_DIRECTORY_PATTERN = re.compile(r"(?<![^/])labels(?=/)")
_YOLO_NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")


def join_coco_records(file: Path, document: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each image's fields and its category names as `label`.

    An image without an annotation has no objects if the file has boxes, and has no record otherwise.
    """
    try:
        name_by_id = {str(category["id"]): str(category["name"]) for category in document["categories"]}
        if any(category["name"] in (None, "") for category in document["categories"]):
            raise UserError(f"{file} has a category without a name.")
        names_by_image = defaultdict(set)
        annotations = document.get("annotations", [])
        for annotation in annotations:
            names_by_image[str(annotation["image_id"])].add(name_by_id[str(annotation["category_id"])])
        has_boxes = any("bbox" in annotation for annotation in annotations)
        records = []
        for image in document["images"]:
            names = sorted(names_by_image[str(image["id"])])
            if names or has_boxes:
                records.append(image | {"label": names})
    except (KeyError, TypeError) as error:
        raise UserError(f"{file} is not valid COCO JSON: a key or an id is missing ({error}).") from None
    return records


def read_yolo_rows(root: Path, files: list[str], images: list[str]) -> list[list[str]]:
    """Return [image path, JSON list of class names] for each YOLO label file. Paths are relative to `root`."""
    image_by_stem = {posixpath.splitext(path)[0]: path for path in images}
    indices_by_image = {}
    invalid_paths = []
    for path in files:
        stem = path.removesuffix(".txt")
        image = image_by_stem.get(stem) or image_by_stem.get(_YOLO_LABEL_DIRECTORY_PATTERN.sub("images", stem))
        if stem == path or not image:
            continue
        matches = [_YOLO_LINE_PATTERN.fullmatch(line) for line in _read_lines(root / path)]
        if all(matches):
            indices_by_image[image] = {int(match[1]) for match in matches if match}
        else:
            invalid_paths.append(path)
    used_indices = set[int]().union(*indices_by_image.values())
    if not used_indices or len(invalid_paths) > len(indices_by_image):
        return []
    if invalid_paths:
        raise UserError(f"{root / invalid_paths[0]} is not a YOLO label file: expected lines of `class x y w h`.")
    names = _read_yolo_names(root, files) or {index: str(index) for index in used_indices}
    if unknown_indices := used_indices - names.keys():
        raise UserError(f"The YOLO labels in {root} use the class index {min(unknown_indices)}, which has no name.")
    return [[image, json.dumps([names[index] for index in indices])] for image, indices in indices_by_image.items()]


def _read_lines(file: Path) -> list[str]:
    return [line.strip() for line in file.read_text("utf-8-sig", "replace").splitlines() if line.strip()]


def _read_yolo_names(root: Path, files: list[str]) -> dict[int, str]:
    for path in files:
        if path.endswith((".yaml", ".yml")) and (get_basename(path) in _YOLO_NAME_FILES or not get_parent(path)):
            document = parse_yaml((root / path).read_bytes(), str(root / path))
            names = document.get("names") if isinstance(document, dict) else None
            if isinstance(names, list):
                return dict(enumerate(map(str, names)))
            if isinstance(names, dict):
                return {int(index): str(name) for index, name in names.items() if str(index).isdecimal()}
    name_files = [path for path in files if get_basename(path) in _YOLO_NAME_FILES[-2:]]
    return dict(enumerate(_read_lines(root / name_files[0]))) if name_files else {}
