import itertools
import random

import pytest
from planted import CLASSES, create_images, discover_manifest, read_annotations, write_file, write_table

from pipeline.common.errors import Setting, UserError


def follow_advice(root):
    """Apply the first hint of each refusal, and return the annotations and the number of refusals."""
    settings = {}
    for refusal_count in range(5):
        try:
            return read_annotations(root, **settings), refusal_count
        except UserError as error:
            hint = next(part for part in error.parts if isinstance(part, Setting))
            settings[hint.key.removeprefix("data.")] = hint.value
    pytest.fail(f"The advice does not converge: {settings}")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("faults", [faults for count in (1, 2) for faults in itertools.combinations(range(3), count)])
def test_following_the_advice_gives_the_planted_labels(tmp_path, faults, seed):
    has_spellings, has_unknown_column, has_unlisted_images = (index in faults for index in range(3))
    rng = random.Random(seed)
    expected = create_images(tmp_path, rng.choice(["{n}.jpg", "images/{n}.jpg"]), images_per_class=rng.randint(6, 9))
    rows = [
        {"path": path, "patientid": index // 2, "sex": rng.choice("MF")}
        | {"finding" if has_unknown_column else "label": label.title() if has_spellings and index < 3 else label}
        for index, (path, (label, _)) in enumerate(expected.items())
    ]
    header = rng.sample(list(rows[0]), 4)
    table_name = "labels" + rng.choice([".csv", ".tsv", ".jsonl", ".xlsx"])
    write_table(tmp_path, table_name, header, [[row[name] for name in header] for row in rows])
    if has_unlisted_images:
        create_images(tmp_path, "extra{n}.jpg")
    assert follow_advice(tmp_path) == (expected, len(faults))


def test_uncertain_and_blank_cells_are_mapped_by_the_advice(tmp_path):
    cells = {f"{index}.jpg": [("1.0", "", "0.0", "-1.0")[(index + bit) % 4] for bit in range(3)] for index in range(12)}
    for path in cells:
        write_file(tmp_path, path)
    write_table(tmp_path, "scans.csv", ["path", *CLASSES], [(path, *row) for path, row in cells.items()])
    annotations, refusal_count = follow_advice(tmp_path)
    assert refusal_count == 1
    assert [annotations[f"{index}.jpg"][0] for index in range(4)] == ["fern", "", "reed", "moss"]
    assert read_annotations(tmp_path, value_map={"": "0", "-1": "1"})["2.jpg"][0] == "moss|reed"


def test_hints_that_fail_are_not_offered(tmp_path):
    create_images(tmp_path, "{n}.jpg")
    with pytest.raises(UserError, match="no class directories") as caught:
        discover_manifest(tmp_path)
    assert "data.layout" not in str(caught.value)


@pytest.mark.parametrize("name", ["truth.yaml", "survey.dat", "index.xml", "NOTES"])
def test_unread_file_that_names_the_images_stops_unless_it_agrees(tmp_path, name):
    expected = create_images(tmp_path, "{c}/{n}.jpg")
    write_file(tmp_path, name, "".join(f"<{path}> {label}\n" for path, (label, _) in expected.items()))
    assert read_annotations(tmp_path) == expected
    write_file(tmp_path, name, "".join(f"<{path}> {'ab'[n % 2]}\n" for n, path in enumerate(expected)))
    with pytest.raises(UserError, match=f"{name} names 12 of the images"):
        discover_manifest(tmp_path)
    assert follow_advice(tmp_path) == (expected, 1)


def test_checksum_list_is_no_label_file(tmp_path):
    expected = create_images(tmp_path, "{c}/{n}.jpg")
    write_file(tmp_path, "MD5SUMS", "".join(f"{n:032x}  {path}\n" for n, path in enumerate(expected)))
    assert read_annotations(tmp_path) == expected


@pytest.mark.parametrize("classes", [("part1", "part2"), ("patient001", "patient002", "patient003")])
def test_shards_and_subjects_are_classes_only_on_request(tmp_path, classes):
    expected = create_images(tmp_path, "{c}/{n}.jpg", classes=classes)
    assert follow_advice(tmp_path) == (expected, 1)
