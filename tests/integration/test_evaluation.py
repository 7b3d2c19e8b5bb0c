import io

import keras
import numpy as np
import pytest
import tiny
from PIL import Image
from scipy.special import softmax

import pipeline
from pipeline import UserError
from pipeline.analysis.explanations import explain_images
from pipeline.cli.prediction import run_predict
from pipeline.reporting.overlays import save_explanations


def test_the_temperature_is_built_in_unless_it_is_turned_off(tmp_path):
    data = tiny.write_classes(tmp_path / "data", numbers=range(80))
    for file in sorted(data.glob("ant/*"))[:20]:
        file.rename(data / "bee" / file.name)
    run = tiny.train_run(data, tmp_path / "run", {"data.val_fraction": 0.5}, stage=1).run
    pixels, temperature = np.array([tiny.generate_image(0, 0, 8)], "float32"), pipeline.load(run).temperature
    tempered = keras.models.load_model(run / "best.hdf5", compile=False)(pixels)
    tiny.train_run(None, run, {"predict.calibrate": False}, base={}, stage=1)
    assert temperature != 1 == pipeline.load(run).temperature
    np.testing.assert_allclose(
        tempered, softmax(np.log(pipeline.load(run).outputs(pixels)) / temperature, 1), atol=1e-5
    )


def test_python_takes_paths_arrays_and_pil_images(data_directory, finished_run):
    model, file = pipeline.load(finished_run), data_directory / "bee/1_0.png"
    array = np.asarray(Image.open(file))
    results = model.predict([file, str(file), Image.open(file), array, array.astype(float), array[None]], top=2)
    assert [result.path for result in results] == [str(file)] * 2 + [None] * 4
    assert [result.probability for result in results] == pytest.approx([results[0].probability] * 6)
    assert len(model.predict(data_directory / "bee")) == 14
    with pytest.raises(UserError, match="0 to 255"):
        model.predict(array / 255)


def test_python_takes_bytes_and_open_files_and_embeds(data_directory, finished_run):
    model, file = pipeline.load(finished_run), data_directory / "bee/1_0.png"
    with file.open("rb") as opened:
        features = model.embed([file, file.read_bytes(), io.BytesIO(file.read_bytes()), opened])
    expected = keras.Model(model.model.input, model.model.get_layer("head_pool_dropout").input)
    np.testing.assert_allclose(features, [expected(model.load_pixels(file)[None] * 1.0)[0]] * 4, atol=1e-4)
    assert model.embed([]).shape == (0, features.shape[1]) and len(model.predict(file.read_bytes())) == 1
    with file.open() as opened, pytest.raises(UserError, match="'rb'"):
        model.predict(opened)


def test_a_recall_changes_the_answers_without_training(data_directory, finished_run):
    plain, few = (pipeline.load(finished_run, {"predict.recall": recall}) for recall in ({}, {"bee": 0.01}))
    outputs = plain.outputs(data_directory)
    answered = [answer == "bee" for answer in few.decode_answers(outputs)]
    assert answered == list(outputs[:, 1] >= few.thresholds["bee"]) and sum(answered) < plain.decode_answers(
        outputs
    ).count("bee")
    with pytest.raises(UserError, match="Did you mean 'bee'"):
        pipeline.load(finished_run, {"predict.recall": {"be": 0.9}})
    with pytest.raises(UserError, match="cannot change when predicting"):
        pipeline.load(finished_run, {"data.size": 16})


def test_a_format_1_model_has_no_record_of_familiar_images_or_of_recalls(data_directory):
    old = tiny.FIXTURES / "format1"
    assert pipeline.load(old).predict(data_directory / "bee/1_0.png")[0].familiar is None
    model = pipeline.load(old, {"predict.recall": {pipeline.load(old).classes[0]: 0.9}})
    with pytest.raises(UserError, match="no held-out scores"):
        model.predict(data_directory / "bee/1_0.png")


def test_evaluate_knows_training_images_after_they_are_saved_again(data_directory, finished_run, tmp_path):
    trained = [row["path"] for row in tiny.read_csv_rows(finished_run / "split.csv") if row["split"] == "train"][::4]
    other = tiny.write_classes(tmp_path / "other", numbers=range(50, 52))
    for path in trained:
        Image.open(data_directory / path).resize((48, 48)).save((other / path).with_suffix(".jpg"), quality=95)
    results = pipeline.evaluate(finished_run, other)
    assert (results["split"], results["images"], results["trained_on"]) == ("all", len(trained) + 6, len(trained))
    assert pipeline.evaluate(finished_run, data_directory) == pipeline.evaluate(finished_run)


def test_sorting_into_the_images_own_directory_does_not_sort_its_copies(finished_run, tmp_path):
    images = tiny.write_classes(tmp_path / "photos", numbers=range(2))
    for _ in range(2):
        run_predict(finished_run, [images], 1, False, None, images / "sorted")
    assert len(list(images.glob("sorted/*/*"))) == 6


def test_flip_averaging(finished_run, run_directory):
    pipeline.train(None, run_directory, overrides={"predict.flip": True})
    array = np.asarray(tiny.generate_image(0, 0, 8))
    both = pipeline.load(finished_run).probabilities([array, array[:, ::-1]])
    np.testing.assert_allclose(pipeline.load(run_directory).probabilities(array)[0], both.mean(0), atol=1e-6)


def test_grad_cam_points_at_the_evidence(tmp_path):
    for index in range(40):
        image = np.random.default_rng(index).integers(100, 140, (32, 32, 3), np.uint8)
        top, left = 16 * (index // 2 % 2), 16 * (index // 4 % 2)
        image[top + 3 : top + 13, left + 3 : left + 13] = (255, 0, 0) if index % 2 else (0, 0, 255)
        (tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "data" / "ab"[index % 2] / f"{index}.png")
    changes = {"model.backbone": "small_resnet", "data.size": 32, "data.near_duplicates": "ignore", "stage1.epochs": 15}
    run = tiny.train_run(tmp_path / "data", tmp_path / "run", changes | {"stage1.optimizer": "adam"}, stage=1).run
    results = list(explain_images(run, [tmp_path / "data/b" / f"{index}.png" for index in (1, 3, 5, 7)]))
    quarters = [result.heatmap.reshape(2, result.photo.height // 2, 2, -1).sum((1, 3)).T.argmax() for result in results]
    assert quarters == [0, 1, 2, 3]
    names = [path.name for path in save_explanations([results[0]] * 2, tmp_path / "out")]
    assert names == ["1.overlay.png", "1.explained.png", "1.2.overlay.png", "1.2.explained.png"]
