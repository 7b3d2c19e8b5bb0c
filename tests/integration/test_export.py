import json
import re
import shutil
import sys
import zipfile

import cv2
import defects
import numpy as np
import pytest
import tiny

import pipeline
from pipeline import UserError
from pipeline.config import DataConfig
from pipeline.data.decode import describe_preprocessing, load_pixels
from pipeline.graph import hardware
from pipeline.models.artifact import read_model_artifact
from pipeline.reporting.export_text import format_agreement, format_export_result
from pipeline.services.export import export_model
from pipeline.services.exporting.formats import get_export_format
from pipeline.services.exporting.verification import verify_export, verify_extra_output

FILE_NAMES = {"keras": "model.keras", "savedmodel": "saved_model", "litert": "model.tflite", "onnx": "model.onnx"}
COMMON_CODE, *FORMAT_CODE_BLOCKS = re.findall(
    r"```python\n(.*?)```", (tiny.ROOT / "docs/export.md").read_text(), re.DOTALL
)
LABELS = {"multi": ["a", "b", "a|b"], "number": ["1010.5", "1020", "1043.25"]}
LABELS["timestamp"] = ["1700000010.5", "1700000020", "1700000043.25"]


@pytest.fixture(scope="module")
def runs(finished_run, data_directory, tmp_path_factory):
    """A run for each task. All but the single run have non-square inputs, `data.crop` and `predict.flip`."""
    run_by_task = {"single": finished_run}
    for task, labels in LABELS.items():
        directory = shutil.copytree(data_directory, tmp_path_factory.mktemp(task) / "data")
        rows = [
            f"{file.relative_to(directory)},{labels[int(file.name[0])]}" for file in sorted(directory.glob("*/*.png"))
        ]
        (directory / "labels.csv").write_text("\n".join(["path,label", *rows]))
        overrides = {"task": "multi" if task == "multi" else "number", "data.size": [8, 12], "predict.flip": True}
        overrides["data.crop"] = [0.25, 0, 1, 0.75]
        run_by_task[task] = tiny.train_run(directory / "labels.csv", directory.parent / "run", overrides, stage=1).run
    return run_by_task


@pytest.mark.parametrize(
    ("task", "format_name"),
    [
        *(("single", format_name) for format_name in FILE_NAMES),
        ("multi", "litert"),
        ("number", "litert"),
        ("number", "onnx"),
        ("timestamp", "litert"),
    ],
)
def test_documented_code_matches_predict(task, format_name, runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = format_export_result(export_model(runs[task], format_name, False, tmp_path / FILE_NAMES[format_name], None))
    is_number = task in ("number", "timestamp")
    assert is_number or re.search(r"the same answer for (\d+) of \1;", text)
    assert "familiar" in json.loads((tmp_path / f"{FILE_NAMES[format_name]}.json").read_text())["not_included"]
    if format_name == "keras":
        assert b"pipeline" not in zipfile.ZipFile(FILE_NAMES[format_name]).read("config.json")
    tiny.generate_image(1, 99, 16).save("photo.jpg")
    (block,) = (block for block in FORMAT_CODE_BLOCKS if f'"{FILE_NAMES[format_name]}"' in block)
    capsys.readouterr()
    exec(f"{COMMON_CODE}\n{block}", {})
    printed = capsys.readouterr().out.split()
    (expected,) = pipeline.load(runs[task]).predict("photo.jpg")
    if is_number:
        assert float(printed[0]) == pytest.approx(expected.value, abs=0.01)
    else:
        assert "".join(printed[:1]) == expected.label
    if task == "single":
        assert float(printed[1]) == pytest.approx(expected.probability, abs=1e-4)


@pytest.mark.parametrize("size", [20, (16, 24)])
@pytest.mark.parametrize(("shape", "bit_depth"), [((45, 31), 12), ((45, 31, 3), 12), ((45, 31), 16), ((45, 31, 3), 16)])
@pytest.mark.parametrize(
    "rule",
    [{}, {"crop": (0.1, 0.2, 0.9, 0.7)}, {"resize": "pad"}, {"resize": "crop"}, {"resize": "crop", "resize_to": 25}],
)
def test_documented_preprocessing_matches_load_pixels(size, shape, bit_depth, rule, tmp_path):
    cv2.imwrite(tmp_path / "scan.png", np.random.default_rng(0).integers(0, 2**bit_depth, shape, np.uint16))
    settings = DataConfig(size=size, bit_depth=bit_depth, **rule)
    namespace = {}
    exec(COMMON_CODE, namespace)
    actual = namespace["prepare"](tmp_path / "scan.png", json.loads(json.dumps(describe_preprocessing(settings))))
    np.testing.assert_allclose(actual[0], load_pixels(tmp_path / "scan.png", settings), atol=1)


@pytest.fixture(scope="module")
def confidential_run(data_directory, finished_run, tmp_path_factory):
    """A run with the word "confidential" in every path and text setting."""
    directory = tmp_path_factory.mktemp("confidential")
    data_path = shutil.copytree(data_directory, directory / "data")
    (directory / "corrections.csv").write_text("path,label\nant/0_1.png,bee")
    overrides = {
        "notes": "confidential",
        "data.corrections": str(directory / "corrections.csv"),
        "data.group_pattern": r"(?:confidential)?(\d_\d+)",
        "model.weights": str(shutil.copy(finished_run / "best.hdf5", directory)),
    }
    return tiny.train_run(data_path, directory / "run", overrides, stage=1).run


def read_exported_bytes(directory):
    contents = tiny.read_file_contents(directory)
    for path in directory.glob("*.keras"):
        with zipfile.ZipFile(path) as archive:
            contents |= {name: archive.read(name) for name in archive.namelist()}
    return b"".join(contents.values())


@pytest.mark.parametrize(("format_name", "with_provenance"), [*((name, False) for name in FILE_NAMES), ("keras", True)])
def test_private_data_is_exported_only_on_request(format_name, with_provenance, confidential_run, tmp_path):
    path = tmp_path / FILE_NAMES[format_name]
    result = export_model(confidential_run, format_name, False, path, None, 2, with_provenance=with_provenance)
    content = read_exported_bytes(tmp_path)
    digest = bytes.fromhex(read_model_artifact(confidential_run / "best.hdf5").provenance.digests[0])
    assert (b"confidential" in content) == (digest in content) == bool(result.disclosures) == with_provenance
    assert str(tmp_path).encode() not in content and str(tiny.ROOT).encode() not in content


def test_default_keras_export_initializes_a_run(confidential_run, data_directory, tmp_path, caplog):
    export_model(confidential_run, "keras", False, tmp_path / "model.keras", None, 1, familiar=True)
    run = tiny.train_run(data_directory, tmp_path / "run", stage=1, weights=tmp_path / "model.keras").run
    assert "model.keras has no record of the images" in caplog.text
    expected = tiny.read_weights(confidential_run / "best.hdf5")
    assert tiny.are_weights_equal(expected, tiny.read_weights(run / "stage0.hdf5"))


def test_single_image_kernel_centers_require_with_provenance(tmp_path):
    shutil.unpack_archive(tiny.FIXTURES / "format2.zip", tmp_path)
    arguments = tmp_path / "kernel", "litert", False, tmp_path / "model.tflite", tmp_path / "data", 2
    with pytest.raises(UserError, match="--redo 1"):
        export_model(*arguments)
    assert not list(tmp_path.glob("model.*"))
    assert "single training images" in format_export_result(export_model(*arguments, with_provenance=True))


@pytest.fixture(scope="module")
def parts_directory(tmp_path_factory):
    return defects.write_parts(tmp_path_factory.mktemp("parts"), good_count=30, defective_count=12)


@pytest.fixture(scope="module", params=["anomaly", "patch"])
def map_run(request, parts_directory, tmp_path_factory):
    preset, overrides = ("anomaly", {}) if request.param == "anomaly" else ("fast", {"model.head": "patch"})
    overrides |= defects.SETTINGS | {"model.backbone": "plain_cnn", "model.taps": [2], "model.pooling": "max"}
    return pipeline.train(parts_directory, tmp_path_factory.mktemp("map") / "run", preset, overrides).run


@pytest.mark.parametrize("format_name", FILE_NAMES)
def test_map_and_familiar_match_predict(format_name, map_run, parts_directory, tmp_path):
    path = tmp_path / FILE_NAMES[format_name]
    model = pipeline.load(map_run)
    familiar = model.task.name != "anomaly"
    if not familiar:
        with pytest.raises(UserError, match="cannot tell whether an image is familiar"):
            export_model(map_run, format_name, False, path, None, familiar=True)
    result = export_model(map_run, format_name, False, path, parts_directory, 3, familiar=familiar)
    images = [*sorted(parts_directory.glob("good/*.png"))[:3], tiny.generate_image(1, 0)]
    run = get_export_format(format_name, False).load(path)
    rows = [run(model.load_pixels(image)[None].astype(np.float32)) for image in images]
    np.testing.assert_allclose([row["map"][0] for row in rows], model.predict_maps(images), rtol=1e-3, atol=1e-2)
    if familiar:
        expected_familiar = [prediction.familiar for prediction in model.predict(images)]
        assert [row["familiar"][0, 0] >= 0.5 for row in rows] == expected_familiar
        assert set(expected_familiar) == {True, False}
    described_shapes = {
        entry["name"]: entry["shape"] for entry in json.loads(result.metadata_path.read_text())["outputs"]
    }
    assert list(described_shapes) == ["outputs", "map"] + ["familiar"] * familiar
    assert described_shapes == {name: list(array.shape[1:]) for name, array in rows[0].items()}
    assert ("memory bank" in format_export_result(result)) == (model.task.name == "anomaly")


@pytest.mark.parametrize("int8", [False, True])
def test_a_different_map_is_rejected(int8):
    expected = np.float32([[[5, -5]]])
    assert verify_extra_output("map", expected, expected, int8) == 0
    for actual in (-expected, expected * np.nan):
        with pytest.raises(UserError, match="'map' differs"):
            verify_extra_output("map", expected, actual, int8)


def test_solved_model_is_exported_without_tensorflow(map_run, tmp_path):
    code = (
        "import sys; from pathlib import Path; from pipeline.services.export import export_model\n"
        "for name in 'litert', 'onnx': export_model(Path(sys.argv[1]), name, False, Path(name), None, 2)\n"
        "assert not {'tensorflow', 'keras'} & sys.modules.keys()"
    )
    process = tiny.run_stagefit(map_run, command=[sys.executable, "-c", code], cwd=tmp_path)
    assert process.returncode == 0, process.stderr


def test_familiar_is_refused_if_a_class_mean_may_be_one_image(finished_run, tmp_path):
    data_path = tiny.write_classes(tmp_path / "data")
    rows = [
        f"{path.relative_to(data_path)},{path.parent.name},{'val' if path.stem.endswith('_1') else 'train'}"
        for path in data_path.glob("*/*.png")
        if path.parent.name != "cat" or path.stem in ("2_0", "2_1")
    ]
    (data_path / "labels.csv").write_text("\n".join(["path,label,split", *rows]))
    run = tiny.train_run(data_path / "labels.csv", tmp_path / "run", {"stage2.epochs": 0, "stage3.epochs": 0}).run
    checkpoint_path = tmp_path / "copy.hdf5"
    shutil.copy(finished_run / "best.hdf5", checkpoint_path)
    for model_path, reason in ((run, "'cat' is over one training image"), (checkpoint_path, "sizes are unknown")):
        with pytest.raises(UserError, match=reason):
            export_model(model_path, "litert", False, tmp_path / "model.tflite", None, familiar=True)


def test_full_int8_is_verified_and_described(data_directory, tmp_path):
    overrides = {"model.pooling": "avg", "stage2.epochs": 0, "stage3.epochs": 0}
    run = tiny.train_run(data_directory, tmp_path / "run", overrides).run
    result = export_model(run, "litert", False, tmp_path / "model.tflite", None, full_int8=True)
    assert "Input: uint8 RGB" in format_export_result(result)
    assert 0 < result.agreement.max_difference < 0.1
    assert json.loads(result.metadata_path.read_text())["quantization"]["output_scale"] == 1 / 256
    checkpoint_path = tmp_path / "copy.hdf5"
    shutil.copy(run / "best.hdf5", checkpoint_path)
    with pytest.raises(UserError, match="calibrates on training images"):
        export_model(checkpoint_path, "litert", False, tmp_path / "copy.tflite", None, full_int8=True)


def test_full_int8_refuses_a_model_with_a_map(map_run, tmp_path):
    with pytest.raises(UserError, match="cannot quantize"):
        export_model(map_run, "litert", False, tmp_path / "model.tflite", None, full_int8=True)


def test_int8_is_smaller(finished_run, tmp_path):
    for int8 in (False, True):
        export_model(finished_run, "litert", int8, tmp_path / f"{int8}.tflite", None)
    assert (tmp_path / "True.tflite").stat().st_size < (tmp_path / "False.tflite").stat().st_size / 2


@pytest.mark.parametrize("name", ["model.tflite", "model.tflite.json"])
def test_existing_files_are_not_overwritten(name, finished_run, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} exists already"):
        export_model(finished_run, "litert", False, tmp_path / "model.tflite", None)
    assert tiny.read_file_contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_checkpoint_without_its_data_can_be_exported_again(finished_run, tmp_path):
    checkpoint_path = shutil.copy(finished_run / "best.hdf5", tmp_path / "checkpoint_path.hdf5")
    for _ in range(2):
        result = export_model(checkpoint_path, "litert", False, tmp_path / "model.tflite", None)
        assert "stock images" in format_export_result(result)
        (tmp_path / "model.tflite").unlink()


@pytest.mark.parametrize(
    ("task", "expected", "close", "far", "int8"),
    [
        ("single", [0.9, 0.1, 0], [0.9005, 0.0995, 0], [0.89, 0.11, 0], False),
        ("single", [0.62, 0.38, 0], [0.58, 0.42, 0], [0.4, 0.6, 0], True),
        ("single", [0.51, 0.49, 0], [0.49, 0.51, 0], [np.nan] * 3, True),
        ("multi", [0.99, 0.01], [0.9895, 0.01], [0.99, 0.02], False),
        ("number", [1020], [1020.02], [1020.1], False),
        ("number", [1020], [1020.02], [1025], True),
    ],
)
def test_verify_export_enforces_tolerances(task, expected, close, far, int8, runs):
    model = pipeline.load(runs[task])
    expected, close, far = np.float32([[expected], [close], [far]])
    assert "at most" in format_agreement(verify_export(model, expected, close, int8))
    with pytest.raises(UserError, match="disagrees"):
        verify_export(model, expected, far, int8)


def test_gpu_tolerance_allows_tf32_rounding(finished_run, monkeypatch):
    monkeypatch.setattr(hardware, "list_gpus", lambda: ["a GPU"])
    expected, actual = np.float32([[[0.9, 0.1, 0]], [[0.895, 0.105, 0]]])
    assert "1 of 1" in format_agreement(verify_export(pipeline.load(finished_run), expected, actual, int8=False))
