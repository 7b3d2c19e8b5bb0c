"""The unmodified `fast` preset, with its downloaded weights, on a task that needs pretrained features."""

import numpy as np
from PIL import Image, ImageDraw

import pipeline

SIDE_COUNT_BY_SHAPE = {"triangle": 3, "square": 4, "circle": 60}
MIN_ACCURACY = 0.9


def draw_shape(shape, generator):
    """Position, size, rotation and colors are random, so only the outline identifies the class."""
    background_color = generator.integers(0, 256, 3)
    fill_color = (background_color + generator.integers(96, 160, 3)) % 256
    radius = generator.uniform(22, 40)
    center_x, center_y = generator.uniform(radius, 96 - radius, 2)
    image = Image.new("RGB", (96, 96), tuple(background_color.tolist()))
    ImageDraw.Draw(image).regular_polygon(
        (center_x, center_y, radius), SIDE_COUNT_BY_SHAPE[shape], generator.uniform(0, 360), tuple(fill_color.tolist())
    )
    return image


def test_fast_preset_recognizes_shapes(tmp_path):
    generator = np.random.default_rng(0)
    for shape in SIDE_COUNT_BY_SHAPE:
        (tmp_path / "data" / shape).mkdir(parents=True)
        for index in range(16):
            draw_shape(shape, generator).save(tmp_path / "data" / shape / f"{index}.png")
    result = pipeline.train(tmp_path / "data", tmp_path / "run", config="fast")

    expected_labels = [*SIDE_COUNT_BY_SHAPE] * 10
    predictions = pipeline.load(result.run).predict([draw_shape(shape, generator) for shape in expected_labels])
    accuracy = np.mean([prediction.label == label for prediction, label in zip(predictions, expected_labels)])
    assert accuracy >= MIN_ACCURACY
