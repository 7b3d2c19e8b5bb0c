"""A real `stagefit label` process on generated images."""

import subprocess
from contextlib import contextmanager

import tiny

CLASS_NAMES = ["ant", "<b>bee", "=cat"]
SET_OPTIONS = tiny.format_set_options(
    {"model.hidden_units": 0, "stage1.optimizer": "lbfgs", "stage1.epochs": 1, "stage2.epochs": 0, "stage3.epochs": 0}
)


def write_unlabelled_images(directory, count_per_class):
    """Each file name starts with the index of the image's class."""
    directory.mkdir()
    for class_index in range(len(CLASS_NAMES)):
        for image_index in range(count_per_class):
            tiny.generate_image(class_index, image_index).save(directory / f"{class_index}{image_index}.png")
    return directory


@contextmanager
def run_app(*arguments):
    """Yield the address of the page. The server is killed afterwards."""
    command = [*tiny.COMMAND, "label", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()
