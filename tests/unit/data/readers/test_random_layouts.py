"""Property test: a random layout is either read correctly or rejected, and is rarely rejected."""

import random

from planted import read_annotations, write_file, write_table

from pipeline import UserError
from pipeline.data.readers.walk import get_basename, get_stem

CLASSES = [("fern", "moss", "reed"), ("Great Dane", "pug"), ("bus", "car", "tram"), ("0", "1", "2"), ("ok", "scratch")]
SPLIT_NAMES = [
    ("train", "val", "test"),
    ("Training", "Validation", "Testing"),
    ("train_set", "valid_set", "test_set"),
    ("leaves_train", "leaves_dev", "leaves_test"),
    ("TrainImages", "ValImages", "TestImages"),
]
WRAPPERS = ["", "", "archive/", "Plants v2/data/", "my_test_project/"]
UNRELATED_FILES = {
    "README.txt": "Photos by us.\n",
    "LICENSE": "Free",
    "classes.txt": "one\ntwo\n",
    "stats.csv": "mean,deviation\n1,2\n",
    "sample_submission.csv": "image,label\n1.jpg,x\n",
    "logo.png": None,
    "scripts/load.py": "",
    "__MACOSX/._1.jpg": None,
    "info.json": '{"version": 2}',
}


def generate_layout(root, rng):
    """Write a random layout under `root`, and return the expected (label, split) by path."""
    classes = rng.choice(CLASSES)
    label_sources = ["directories", "table", "table", "one-hot"]
    if classes[0] != "0":
        label_sources.append("names")
    label_source = rng.choice(label_sources)
    has_label_table = label_source in ("table", "one-hot")
    split_sources = ["none", "directories", "tables"]
    if has_label_table:
        split_sources += ["column", "directories and tables"]
    split_source = rng.choice(split_sources)
    splits = ["train"] if split_source == "none" else rng.choice([["train", "test"], ["train", "val", "test"]])
    split_names = dict(zip(("train", "val", "test"), rng.choice(SPLIT_NAMES)))
    wrapper = rng.choice(WRAPPERS)
    image_directory = rng.choice(["", "images/"])
    restarts_numbering = split_source == "directories and tables" and rng.random() < 0.5
    default_prefix = rng.choice(["", "img_"])

    expected = {}
    for split in splits:
        labels = classes * (5 if split == "train" else 2)
        split_directory = f"{split_names[split]}/" if split_source.startswith("directories") else ""
        for index, label in enumerate(labels, 0 if restarts_numbering else len(expected)):
            class_directory = f"{label}/" if label_source == "directories" else ""
            prefix = f"{label}_" if label_source == "names" else default_prefix
            path = f"{wrapper}{split_directory}{image_directory}{class_directory}{prefix}{index}.jpg"
            write_file(root, path)
            expected[path] = (label, split)

    format_path = rng.choice(
        [lambda path: path.removeprefix(wrapper), get_basename, get_stem, lambda path: f"D:\\old\\{path}"]
    )
    suffixes = ["csv", "csv", "tsv", "jsonl", "json", "xlsx"]
    if label_source == "table" and split_source != "column" and format_path is not get_stem:
        suffixes.append("txt")
    suffix = rng.choice(suffixes)
    header = [rng.choice(["image", "filename", "id", "path"])]
    if label_source == "one-hot":
        header += classes
    else:
        label_column = rng.choice(["label", "class", "kind"])
        if has_label_table:
            header.append(label_column)
    if split_source == "column":
        header.append("split")
    table_directory = wrapper + rng.choice(["", "", "meta/"])
    rows_by_file = {}
    for path, (label, split) in expected.items():
        row = [format_path(path)]
        if label_source == "one-hot":
            row += [int(label == name) for name in classes]
        elif has_label_table:
            row.append(label)
        if split_source == "column":
            row.append(split)
        if split_source.endswith("tables"):
            rows_by_file.setdefault(f"{table_directory}{split_names[split]}.{suffix}", []).append(row)
        elif has_label_table:
            rows_by_file.setdefault(f"{table_directory}labels.{suffix}", []).append(row)
    for file, rows in rows_by_file.items():
        write_table(root, file, header, rng.sample(rows, len(rows)))

    for file in rng.sample(sorted(UNRELATED_FILES), rng.randrange(4)):
        write_file(root, rng.choice(["", wrapper]) + file, UNRELATED_FILES[file])
    if "test" not in splits and rng.random() < 0.5:
        for index in range(900, 908):
            write_file(root, f"{wrapper}{split_names['test']}/{index}.jpg")
    return expected


def test_random_layout_is_read_correctly_or_rejected(tmp_path):
    error_by_seed = {}
    for seed in range(300):
        expected = generate_layout(tmp_path / str(seed), random.Random(seed))
        try:
            assert read_annotations(tmp_path / str(seed)) == expected, f"seed {seed}"
        except UserError as error:
            error_by_seed[seed] = str(error)
    assert len(error_by_seed) <= 6, error_by_seed
