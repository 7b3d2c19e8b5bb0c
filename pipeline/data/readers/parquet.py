"""Parquet files: their rows, and the extraction of embedded images into the cache."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.common.cache import get_cached_directory
from pipeline.common.errors import UserError
from pipeline.common.logging import logger
from pipeline.data.decode import has_image_suffix
from pipeline.data.readers.name_patterns import parse_split
from pipeline.data.readers.walk import list_images
from pipeline.data.spreadsheet import format_csv

_BATCH_ROW_COUNT = 64
_MAX_FIGURE_COUNT = 4  # image files that may illustrate a data set's description


@contextmanager
def _open_parquet(file: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file) as parquet_file:
            yield parquet_file
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {file} as Parquet: {error}") from None


def _find_image_columns(schema: Any) -> list[str]:
    """Return the columns of bytes, or of structs with a field `bytes`."""
    return [field.name for field in schema if "binary" in str(field.type)]


def find_image_parquet_files(source: Path) -> list[Path]:
    """Return the Parquet files with embedded images: `source`, or those up to two levels below it.

    A directory that has image files is read as it is.
    """
    candidates = sorted([*source.glob("*.parquet"), *source.glob("*/*.parquet")]) if source.is_dir() else [source]
    if candidates and source.is_dir() and len(list(list_images(source))) > _MAX_FIGURE_COUNT:
        return []
    files = []
    for file in candidates:
        if file.suffix.lower() == ".parquet" and not file.name.startswith("."):
            with _open_parquet(file) as parquet_file:
                if _find_image_columns(parquet_file.schema_arrow):
                    files.append(file)
    return files


def iter_parquet_records(file: Path) -> Iterator[dict[str, Any]]:
    """Yield each row. Class indices become names if the file has Hugging Face's metadata, in which -1 is no label."""
    with _open_parquet(file) as parquet_file:
        metadata = json.loads((parquet_file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        names_by_column = {
            column: dict(enumerate(feature["names"]))
            for column, feature in features.items()
            if isinstance(feature, dict) and "names" in feature
        }
        for batch in parquet_file.iter_batches(_BATCH_ROW_COUNT):
            for record in batch.to_pylist():
                yield record | {column: names.get(record.get(column)) for column, names in names_by_column.items()}


def get_extracted_images(files: list[Path]) -> Path:
    """Return the cache directory with the images of `files` and a table of their other columns."""
    identity = [[str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns] for file in files]
    return get_cached_directory(identity, lambda directory: _extract_images(files, directory))


def _extract_images(files: list[Path], output_directory: Path) -> None:
    (output_directory / "images").mkdir(parents=True)
    splits = [parse_split(file.stem) or parse_split(file.parent.name) for file in files]
    rows: list[dict[str, Any]] = []
    for file, split in zip(files, splits):
        logger.info(f"Extracting the images of {file.name}")
        with _open_parquet(file) as parquet_file:
            image_columns = _find_image_columns(parquet_file.schema_arrow)
        if len(image_columns) > 1:
            raise UserError(f"{file} has the binary columns {' and '.join(image_columns)}. Expected one, of images.")
        for row_number, record in enumerate(iter_parquet_records(file), 1):
            image = record.pop(image_columns[0])
            fields = image if isinstance(image, dict) else {"bytes": image}
            if not isinstance(fields.get("bytes"), bytes):
                raise UserError(f"{file}, row {row_number}: the column {image_columns[0]!r} has no embedded image.")
            name = fields.get("path") or ""
            path = f"images/{len(rows):07}{PurePosixPath(name).suffix if has_image_suffix(name) else '.jpg'}"
            (output_directory / path).write_bytes(fields["bytes"])
            rows.append(({"split": split} if len(set(splits)) > 1 else {}) | record | {"path": path})
    header = list(dict.fromkeys(["path", *(name for row in rows for name in row)]))
    table = format_csv(header, ([row.get(name) for name in header] for row in rows))
    (output_directory / "labels.csv").write_text(table, encoding="utf-8")
