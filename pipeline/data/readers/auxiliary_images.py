"""Detection of images that are not samples: segmentation masks, and copies of whole directories."""

import filecmp
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.data.decode import ImageDecodeError, decode_image
from pipeline.data.readers.name_patterns import (
    is_generic_name,
    is_split_name,
    parse_split,
    remove_split_words,
    tokenize_name,
)
from pipeline.data.readers.tree import DirectoryNode, build_tree
from pipeline.data.readers.walk import get_parent, get_stem

_MASK_REASON = "a mask of another image"
_MASK_WORDS = r"masks?|trimaps?|segmentations?|segs?|gt|ground[ _-]?truths?|annotations?|labels?"
_MASK_WORD_PATTERN = re.compile(rf"(?<![a-z])(?:{_MASK_WORDS})(?![a-z])")
_MASK_AFFIX_PATTERN = re.compile(rf"[ _.-](?:{_MASK_WORDS})(?:[ _-]?\d+)?$|^(?:{_MASK_WORDS})[ _.-]", re.IGNORECASE)
_NON_CLASS_PATTERN = re.compile(r"trimaps?|segmentations?|ground ?truths?|annotations?")
_MASK_SUFFIXES = (".png", ".gif")
_MIN_PAIRED_FRACTION = 0.8
_MAX_DECODED_PAIRS = 5
_MAX_COMPARED_FILES = 20


class AuxiliaryImages(NamedTuple):
    reason_by_path: dict[str, str]  # why each image is excluded
    copied_directories: list[str]
    mask_paths: dict[str, str]  # by image path


def find_auxiliary_images(root: Path, images: list[str]) -> AuxiliaryImages:
    """Find the masks and the copies among `images`, which are relative to `root`. Reads a few of the files."""
    tree = build_tree(images)
    copies = _find_copies(root, tree)
    masks = _find_masks(root, tree)
    reason_by_path = dict.fromkeys(masks, _MASK_REASON)
    for copy in copies:
        reason_by_path |= dict.fromkeys(copy.list_images(), f"in a copy of the data ({copy.path})")
    mask_paths = _pair_masks(masks, [path for path in images if path not in reason_by_path]) if masks else {}
    return AuxiliaryImages(reason_by_path, [copy.path for copy in copies], mask_paths)


def _pair_masks(masks: list[str], images: list[str]) -> dict[str, str]:
    """Return each image's mask. Of images with the same stem, the one that shares most directory names gets it."""
    images_by_key = defaultdict(list)
    for path in images:
        images_by_key[_get_pairing_key(path)].append(path)
    mask_paths = {}
    for mask in masks:
        directories = set(get_parent(mask).split("/"))
        candidates = images_by_key[_get_pairing_key(mask)]
        scores = [len(directories.intersection(get_parent(path).split("/"))) for path in candidates]
        if scores and scores.count(max(scores)) == 1:
            mask_paths[candidates[scores.index(max(scores))]] = mask
    return mask_paths


def _find_same_stem_masks(root: Path, images: list[str]) -> list[str]:
    """Return the masks such as `1.png` next to `1.jpg`. All `images` are in one directory."""
    photo_by_stem = {get_stem(path): path for path in images if not path.lower().endswith(_MASK_SUFFIXES)}
    masks = [path for path in images if path.lower().endswith(_MASK_SUFFIXES) and get_stem(path) in photo_by_stem]
    sampled_masks = masks[:: len(masks) // _MAX_DECODED_PAIRS + 1]
    mask_count = sum(
        _has_few_colors(root / mask, 4, 8) and not _has_few_colors(root / photo_by_stem[get_stem(mask)], 4, 8)
        for mask in sampled_masks
    )
    return masks if mask_count > len(sampled_masks) / 2 else []


def _find_masks(root: Path, node: DirectoryNode) -> list[str]:
    masks = _find_same_stem_masks(root, node.direct_images)
    if _MASK_WORD_PATTERN.search("\n".join(node.direct_images).lower()):  # leaf_mask.png next to leaf.png
        stems = set(map(get_stem, node.direct_images))
        candidates = (path for path in node.direct_images if _MASK_AFFIX_PATTERN.search(get_stem(path)))
        masks += [path for path in candidates if _get_pairing_key(path) in stems]
    for name, child in node.children.items():
        if _MASK_WORD_PATTERN.search(" ".join(tokenize_name(name))) and _is_mask_directory(root, child, node):
            masks += child.list_images()
        else:
            masks += _find_masks(root, child)
    return masks


def _get_pairing_key(path: str) -> str:
    """Return the part of the file name that an image and its mask share."""
    return _MASK_AFFIX_PATTERN.sub("", get_stem(path))


def _is_mask_directory(root: Path, node: DirectoryNode, parent: DirectoryNode) -> bool:
    """Return whether the images in `node` are masks of other images in `parent`.

    Matching file names are required, but are not sufficient: `mask/1.jpg` and `no_mask/1.jpg` are two classes.
    """
    siblings = [child for child in parent.children.values() if child is not node]
    other_images = parent.direct_images + [path for sibling in siblings for path in sibling.list_images()]
    image_by_key = {_get_pairing_key(path): path for path in other_images}
    candidates = node.list_images()
    pairs = [(path, image_by_key[key]) for path in candidates if (key := _get_pairing_key(path)) in image_by_key]
    if len(pairs) < _MIN_PAIRED_FRACTION * len(candidates):
        return False
    if all(is_generic_name(sibling.name) or is_split_name(sibling.name) for sibling in siblings):
        return True
    if _NON_CLASS_PATTERN.fullmatch(" ".join(tokenize_name(remove_split_words(node.name)))):
        return True
    pairs = pairs[:: len(pairs) // _MAX_DECODED_PAIRS + 1]
    if not all(_has_few_colors(root / mask) for mask, _ in pairs):
        return False
    return not any(_has_few_colors(root / image) for _, image in pairs)


def _has_few_colors(path: Path, color_count: int = 8, bit_depth: int = 5) -> bool:
    """Return whether `color_count` colors, at `bit_depth` bits per channel, cover over 90% of the pixels."""
    try:
        colors = np.asarray(decode_image(path, 256)[0]).reshape(-1, 3) >> (8 - bit_depth)
    except ImageDecodeError:
        return False
    pixel_counts = np.unique_counts(colors.astype(np.int64) @ [2**16, 2**8, 1]).counts
    return bool(np.sort(pixel_counts)[-color_count:].sum() > 0.9 * pixel_counts.sum())


def _find_copies(root: Path, node: DirectoryNode) -> list[DirectoryNode]:
    """Return the directories below `node` that duplicate their parent or a sibling, file for file."""
    copies = []
    first_by_signature: dict[object, DirectoryNode] = {}
    for child in node.children.values():
        if parse_split(child.name):  # duplicates across splits are reported as such
            continue
        content = child.skip_wrappers()
        repeated_name_count = sum(name in node.children and name != child.name for name in content.children)
        if repeated_name_count > 1 and _is_copy(root, content, node):
            copies.append(child)
            continue
        # One class is never treated as a copy of another, since either label could be the correct one.
        structure = frozenset(content.children) if len(content.children) > 1 else child.name.casefold()
        first = first_by_signature.setdefault((structure, child.image_count), child)
        if first is not child and _is_copy(root, content, first.skip_wrappers()):
            copies.append(child)
    originals = [child for child in node.children.values() if child not in copies]
    return copies + [copy for child in originals for copy in _find_copies(root, child)]


def _is_copy(root: Path, candidate: DirectoryNode, original: DirectoryNode) -> bool:
    paths = candidate.list_images()
    original_paths = [f"{original.path}/{path.removeprefix(candidate.path + '/')}".removeprefix("/") for path in paths]
    step = len(paths) // _MAX_COMPARED_FILES + 1
    pairs = zip(paths[::step], original_paths[::step])
    if not all(have_same_content(root / first, root / second) for first, second in pairs):
        return False
    return set(original_paths) <= set(original.list_images())


def have_same_content(first: Path, second: Path) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False
