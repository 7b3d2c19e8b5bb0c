"""The tree of directories that contain images, and detection of the split directories in it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pipeline.data.readers.name_patterns import (
    ends_with_test_word,
    has_unlabelled_word,
    is_generic_name,
    is_split_name,
    parse_split,
    remove_split_words,
)
from pipeline.data.readers.walk import get_parent

# Split names that are also class names: `train` next to `bus`, or `valid` next to `invalid`.
_AMBIGUOUS_SPLIT_NAMES = ("train", "training", "valid", "dev")


@dataclass(eq=False)
class DirectoryNode:
    path: str  # relative to the data root
    name: str
    direct_images: list[str] = field(default_factory=list)  # paths, excluding those in subdirectories
    children: dict[str, DirectoryNode] = field(default_factory=dict)
    image_count: int = 0  # at any depth
    split: str = ""  # set only on the directory whose name gives the split

    def iter_nodes(self) -> Iterator[DirectoryNode]:
        """Yield this node and its descendants, in preorder."""
        yield self
        for child in self.children.values():
            yield from child.iter_nodes()

    def list_images(self) -> list[str]:
        return [path for node in self.iter_nodes() for path in node.direct_images]

    def skip_wrappers(self) -> DirectoryNode:
        """Return the first node, from this one down, that is more than a wrapper of one directory of directories."""
        if len(self.children) == 1:
            (child,) = self.children.values()
            if child.children and len(self.direct_images) < child.image_count:
                return child.skip_wrappers()
        return self


def build_tree(images: Iterable[str]) -> DirectoryNode:
    images_by_directory = defaultdict(list)
    for path in images:
        images_by_directory[get_parent(path)].append(path)
    root = DirectoryNode("", "")
    for directory, paths in images_by_directory.items():
        parts = directory.split("/") if directory else []
        node = root
        node.image_count += len(paths)
        for depth, name in enumerate(parts, 1):
            if name not in node.children:
                node.children[name] = DirectoryNode("/".join(parts[:depth]), name)
            node = node.children[name]
            node.image_count += len(paths)
        node.direct_images = paths
    return root


def assign_splits(node: DirectoryNode, force: bool = False, parent_split: str = "") -> dict[str, str]:
    """Set `split` on the split directories below `node`, and return the split of each image in them, by path.

    With `force`, the outermost directories that mention a split are splits, regardless of their siblings.
    """
    split_by_path = dict.fromkeys(node.direct_images, parent_split) if parent_split else {}
    candidates = [child for child in node.children.values() if parse_split(child.name)]
    if parent_split or not force:
        candidates = _select_split_directories(candidates, node, is_inside_split=bool(parent_split))
    for child in candidates:
        child.split = parse_split(child.name)
    for child in node.children.values():
        split_by_path |= assign_splits(child, force, child.split or parent_split)
    return split_by_path


def infer_splits(images: Iterable[str]) -> dict[str, str]:
    """Return the split of each of `images` that is in a split directory, by path."""
    return assign_splits(build_tree(images).skip_wrappers())


def _select_split_directories(
    candidates: list[DirectoryNode], parent: DirectoryNode, is_inside_split: bool
) -> list[DirectoryNode]:
    """Return the `candidates` that are splits, judged by their siblings and their contents."""
    if not candidates:
        return []
    children = list(parent.children.values())
    class_siblings = [
        child
        for child in children
        if not (parse_split(child.name) or is_generic_name(child.name) or has_unlabelled_word(child.name))
    ]
    has_several_splits = len({parse_split(child.name) for child in candidates}) > 1
    if has_several_splits and not class_siblings:
        return candidates
    splits_by_base_name = defaultdict(set)
    for child in candidates:
        splits_by_base_name[remove_split_words(child.name)].add(parse_split(child.name))
    class_name_counts = Counter(name for child in candidates for name in child.skip_wrappers().children)
    class_name_counts.update(child.name for child in class_siblings)
    sibling_image_count = sum(child.image_count for child in class_siblings)
    is_train_dominant = has_several_splits and any(
        parse_split(child.name) == "train" and child.image_count > sibling_image_count for child in candidates
    )

    def is_split_directory(child: DirectoryNode) -> bool:
        if not is_split_name(child.name):  # `seg_train` is a split next to `seg_test`, and `steam_train` is not
            has_counterpart = len(splits_by_base_name[remove_split_words(child.name)]) > 1
            is_only_child = len(children) == 1 and len(child.children) > 1 and not is_inside_split
            is_only_test = (
                len(candidates) == 1
                and child.image_count < parent.image_count
                and not is_inside_split
                and ends_with_test_word(child.name)
            )
            if has_counterpart or is_only_child or is_only_test:
                return True
            shared_class_count = sum(class_name_counts[name] > 1 for name in child.skip_wrappers().children)
            return shared_class_count > 1 and not _have_uniform_subdirectories(children)
        if child.name.casefold() in _AMBIGUOUS_SPLIT_NAMES:
            return not is_inside_split and (bool(child.children) or not class_siblings or is_train_dominant)
        return True

    return list(filter(is_split_directory, candidates))


def _have_uniform_subdirectories(siblings: list[DirectoryNode]) -> bool:
    """Return whether some `siblings` mention no split, yet have the same subdirectories as those that do."""
    if all(parse_split(node.name) for node in siblings):
        return False
    return all(node.children.keys() == siblings[0].children.keys() for node in siblings)
