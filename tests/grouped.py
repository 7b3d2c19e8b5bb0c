"""Synthetic data sets whose images come in groups."""

import numpy as np
from PIL import Image


def generate_scene(rng, side=80):
    blocks = rng.integers(0, 250, (6, 6, 3), np.uint8)
    return np.asarray(Image.fromarray(blocks).resize((side, side), Image.Resampling.BILINEAR))


def generate_burst(rng, frame_count, max_shift=12):
    """Return shifted, noisy crops of one random scene."""
    scene = generate_scene(rng)
    return [
        scene[top : top + 64, left : left + 64] + rng.integers(0, 5, (64, 64, 3), np.uint8)
        for top, left in rng.integers(0, max_shift + 1, (frame_count, 2))
    ]


def generate_stained_patches(rng, patch_count):
    """Return unrelated patterns that share only their colors, as the patches of one microscope slide do."""
    dark_color, light_color = rng.integers(0, 120, 3), rng.integers(135, 255, 3)
    weights = [generate_scene(rng, 32)[..., :1] / 250 for _ in range(patch_count)]
    return [(weight * light_color + (1 - weight) * dark_color).astype(np.uint8) for weight in weights]


def generate_unrelated_images(rng, image_count):
    return [generate_scene(rng, 32) for _ in range(image_count)]


def write_groups(directory, template, generate=generate_burst, group_count=16, group_size=6, seed=0):
    """Write groups that alternate between the classes ant and bee, and return the group index by relative path.

    `template` formats a path from label, group, word (the group as letters), frame, number and a random token.
    """
    rng = np.random.default_rng(seed)
    group_by_path = {}
    for group in range(group_count):
        for frame, pixels in enumerate(generate(rng, group_size)):
            path = template.format(
                label=("ant", "bee")[group % 2],
                group=group,
                word="kind" + chr(ord("a") + group % 26),
                frame=frame,
                number=group * group_size + frame,
                token=rng.bytes(6).hex(),
            )
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / path)
            group_by_path[path] = group
    return group_by_path


def write_table(path, group_by_path, **columns):
    """Write a label table. Each of `columns` maps (row index, group index) to a cell."""
    lines = [",".join(["path", "label", *columns])]
    for index, (image_path, group) in enumerate(group_by_path.items()):
        cells = [str(get_cell(index, group)) for get_cell in columns.values()]
        lines.append(",".join([image_path, ("ant", "bee")[group % 2], *cells]))
    path.write_text("\n".join(lines))
    return path


def count_divided_groups(samples, group_by_path):
    """Return how many (group, split) pairs there are beyond one for each group."""
    pairs = {(group_by_path[sample.path], sample.split) for sample in samples}
    return len(pairs) - len({group for group, _ in pairs})
