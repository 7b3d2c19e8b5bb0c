"""Synthetic layouts with known labels and splits. Readers do not decode images, so each is a few bytes of text."""

import csv
import io
import json

import openpyxl

from pipeline.config import DataConfig
from pipeline.data.readers.layouts import read_manifest

CLASSES = ("fern", "moss", "reed")


def write_file(root, path, content=None):
    """Write a text file. The default content is `path`, so no two files are duplicates."""
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(path if content is None else content, "utf-8")


def create_images(root, pattern, split="train", images_per_class=4, classes=CLASSES):
    """Create files and return their expected (label, split), by path.

    In `pattern`, {c} is the class name, {k} the class index and {n} the image index.
    """
    expected = {}
    for index, label in enumerate(classes * images_per_class):
        path = pattern.format(c=label, k=classes.index(label), n=index)
        write_file(root, path)
        expected[path] = (label, split)
    return expected


def write_table(root, path, header, rows):
    """Write a table in the format given by the suffix of `path`."""
    file = root / path
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in (header, *rows):
            workbook.active.append(row)
        workbook.save(file)
    elif file.suffix == ".jsonl":
        file.write_text("".join(json.dumps(dict(zip(header, row))) + "\n" for row in rows))
    elif file.suffix == ".json":
        file.write_text(json.dumps([dict(zip(header, row)) for row in rows], indent=1))
    elif file.suffix == ".txt":
        file.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows), "utf-8")
    else:
        text = io.StringIO()
        csv.writer(text, delimiter="\t" if file.suffix == ".tsv" else ",").writerows([header, *rows])
        file.write_text(text.getvalue(), "utf-8", newline="")


def discover_manifest(source, task="auto", **settings):
    return read_manifest(source, DataConfig(**settings), task)


def read_annotations(source, task="auto", **settings):
    """Return (label, split) by path. A sample without a split counts as "train", which is where splits are drawn."""
    samples = discover_manifest(source, task, **settings).samples
    return {sample.path: (sample.label, sample.split or "train") for sample in samples}
