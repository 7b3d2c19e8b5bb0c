"""Inference of labels from directory names."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pipeline.common.errors import Setting, UserError, format_list
from pipeline.data.readers.name_patterns import (
    are_integers,
    are_sequence_names,
    could_be_class_name,
    has_unlabelled_word,
    is_container_name,
    is_generic_name,
    is_placeholder,
    is_project_directory_name,
    parse_split,
    remove_split_words,
    tokenize_name,
)
from pipeline.data.readers.tree import DirectoryNode, assign_splits, build_tree

MAX_UNUSED_FRACTION = 0.2
"""The fraction of the images that automatic detection may leave without a label or a reason for exclusion."""

CLASSES_LAYOUT = Setting("data.layout", "classes")
DIRECTORIES_LAYOUT = Setting("data.layout", "folders")
NAMES_LAYOUT = Setting("data.layout", "names")
SPLITS_LAYOUT = Setting("data.layout", "splits")
TABLE_LAYOUT = Setting("data.layout", "table")
_INNERMOST_DIRECTORY_PATTERN = Setting("data.label_pattern", "([^/]+)/[^/]+$")


@dataclass
class PathAnnotations:
    """The labels and splits inferred from the images' paths. `labels` and `splits` are keyed by path."""

    labels: dict[str, str] = field(default_factory=dict)
    splits: dict[str, str] = field(default_factory=dict)
    source: Literal["directories", "file names"] = "directories"
    class_parents: set[str] = field(default_factory=set)  # the parents of the class directories
    top_directory: str = ""  # the outermost directory that is not a wrapper
    ambiguity_error: UserError | None = None  # raised unless a table provides the labels
    notes: list[str] = field(default_factory=list)

    def get_class_names(self) -> list[str]:
        return sorted(set(self.labels.values()))

    def has_clear_classes(self) -> bool:
        """Return whether there are several unambiguous classes that are unlikely to be batches."""
        class_names = self.get_class_names()
        return not self.ambiguity_error and len(class_names) > 1 and not are_sequence_names(class_names)

    def get_layout_setting(self) -> Setting:
        """Return the setting that selects these annotations over any others."""
        if self.source == "file names":
            return NAMES_LAYOUT
        if self.splits:
            return SPLITS_LAYOUT
        return CLASSES_LAYOUT if self.class_parents == {self.top_directory} else DIRECTORIES_LAYOUT


def infer_directory_labels(root: Path, images: list[str], layout: str) -> PathAnnotations:
    """Return the annotations of `images`, which are relative to `root`. An ambiguity is recorded, not raised."""
    top_node = build_tree(images).skip_wrappers()
    annotations = PathAnnotations(top_directory=top_node.path)
    visitor = _ClassDirectoryVisitor(root, annotations, is_layout_explicit=layout in ("folders", "splits"))
    if layout == "classes":
        visitor.add_classes(top_node, list(top_node.children.values()))
        for child in top_node.children.values():
            annotations.splits |= assign_splits(child)
        return annotations
    annotations.splits = assign_splits(top_node, force=layout == "splits")
    try:
        visitor.visit_directory(top_node, "")
    except UserError as error:
        annotations.ambiguity_error = error
    return annotations


class _ClassDirectoryVisitor:
    """Descends through wrapper and split directories, and adds the class directories to `annotations`."""

    def __init__(self, root: Path, annotations: PathAnnotations, is_layout_explicit: bool) -> None:
        self._root = root
        self._annotations = annotations
        self._is_layout_explicit = is_layout_explicit
        self._class_names: set[str] = set()

    def add_classes(self, parent: DirectoryNode, class_nodes: list[DirectoryNode]) -> None:
        self._annotations.class_parents.add(parent.path)
        for node in class_nodes:
            self._class_names.add(node.name)
            self._annotations.labels |= dict.fromkeys(node.list_images(), node.name)

    def visit_directory(self, node: DirectoryNode, split: str) -> None:
        split_nodes = [child for child in node.children.values() if child.split]
        split_nodes.sort(key=lambda child: child.split != "train")
        other_nodes = [child for child in node.children.values() if not child.split]
        if split_nodes and split_nodes[0].split == "train":
            self._check_ignored_siblings(node, split_nodes[0], other_nodes)
        else:
            if split_nodes and len(other_nodes) <= 2:
                other_nodes = [child for child in other_nodes if not has_unlabelled_word(child.name)]
            self._visit_siblings(node, other_nodes, split)
        base_names = [remove_split_words(child.name) for child in split_nodes]
        if 1 < len(set(base_names)) < len(base_names) and all(map(could_be_class_name, base_names)):
            for child, label in zip(split_nodes, base_names):  # cat_train, cat_test, dog_train
                self._annotations.labels |= dict.fromkeys(child.list_images(), label)
            return
        for child in split_nodes:
            self.visit_directory(child, child.split)

    def _visit_siblings(self, parent: DirectoryNode, siblings: list[DirectoryNode], split: str) -> None:
        is_held_out = split in ("val", "test") and bool(self._class_names)
        if is_held_out and any(node.name in self._class_names for node in siblings):
            class_nodes = [
                node for node in siblings if node.name in self._class_names or not is_container_name(node.name)
            ]
            self.add_classes(parent, class_nodes)
            return
        if len(siblings) == 1:
            (node,) = siblings
            if node.children:
                self.visit_directory(node, split)
            elif could_be_class_name(node.name) and not (is_held_out and _is_dummy_class(node.name)):
                self.add_classes(parent, siblings)
            return
        if is_held_out and any(node.children for node in siblings):
            wrappers = siblings
        else:
            wrappers = self._find_wrappers(parent, siblings)
        if wrappers:
            for node in sorted(wrappers, key=lambda wrapper: "train" not in _collect_splits(wrapper)):
                self.visit_directory(node, split)
            self._check_ignored_siblings(parent, wrappers[0], [node for node in siblings if node not in wrappers])
            return
        class_nodes = [node for node in siblings if not is_container_name(node.name)]
        if len(class_nodes) < len(siblings):
            self._visit_siblings(parent, class_nodes, split)
        elif class_nodes:
            if not self._is_layout_explicit:
                self._check_nested_data(parent, class_nodes)
                self._check_shared_subdirectories(parent, class_nodes)
            self.add_classes(parent, class_nodes)

    def _find_wrappers(self, parent: DirectoryNode, siblings: list[DirectoryNode]) -> list[DirectoryNode]:
        """Return the `siblings` that contain class directories and are not classes themselves."""
        names = [node.name for node in siblings]
        if all(map(is_generic_name, names)) and not all(tokenize_name(name)[0] == "part" for name in names):
            return siblings
        if are_sequence_names(names) and "images" in tokenize_name(names[0]):
            return siblings
        data_nodes = [
            node for node in siblings if not (has_unlabelled_word(node.name) or is_project_directory_name(node.name))
        ]
        if len(data_nodes) == 1 and len(data_nodes[0].skip_wrappers().children) > 1:
            return data_nodes
        split_parents = [node for node in siblings if _collect_splits(node)]
        if len(split_parents) == 1 and split_parents[0].image_count > parent.image_count / 2:
            return split_parents
        if len(split_parents) > 1 and any(map(_has_classes_in_splits, split_parents)):
            if self._is_layout_explicit or all(len(_collect_splits(node)) == 1 for node in split_parents):
                return split_parents
            raise UserError(
                t"In {self._root / parent.path}, the classes could be {format_list(names)}, or the directories inside "
                t"their splits. Choose with {CLASSES_LAYOUT} or {SPLITS_LAYOUT}, "
                t"or pass one of them as the data, such as {self._root / split_parents[0].path}."
            )
        return [node for node in siblings if is_container_name(node.name) and len(node.skip_wrappers().children) > 1]

    def _check_ignored_siblings(
        self, parent: DirectoryNode, selected: DirectoryNode, siblings: list[DirectoryNode]
    ) -> None:
        """Raise if reading `selected` and ignoring its `siblings` would leave too many images unused."""
        ignored = [node for node in siblings if not has_unlabelled_word(node.name)]
        ignored_count = sum(node.image_count for node in ignored)
        if self._is_layout_explicit or ignored_count <= MAX_UNUSED_FRACTION * parent.image_count:
            return
        has_splits = bool(_collect_splits(selected))
        description = "the split directory" if has_splits else "class directories in"
        setting = SPLITS_LAYOUT if has_splits else DIRECTORIES_LAYOUT
        raise UserError(
            t"{self._root / parent.path} has {description} {selected.name!r} next to "
            t"{format_list(repr(node.name) for node in ignored)}. Choose with {setting} (the other directories are "
            t"ignored) or {CLASSES_LAYOUT} (each of these directories is a class)."
        )

    def _check_nested_data(self, parent: DirectoryNode, class_nodes: list[DirectoryNode]) -> None:
        """Raise if one of `class_nodes` looks like a whole data set."""
        directory = self._root / parent.path
        class_names = {node.name for node in class_nodes}
        total_count = sum(node.image_count for node in class_nodes)
        for node in class_nodes:
            inner_names = node.skip_wrappers().children
            repeated_names = sorted(name for name in inner_names if name in class_names and name != node.name)
            if len(repeated_names) > 1:
                raise UserError(
                    t"{self._root / node.path} contains {format_list(repeated_names)} again, so it looks like a nested "
                    t"copy of the data. Move it, pass it as the data, or use it as a class with {CLASSES_LAYOUT}."
                )
            if len(inner_names) <= 1 or node.direct_images:
                continue
            if total_count - node.image_count < max(total_count / 10, node.image_count / len(inner_names) / 1.5):
                raise UserError(
                    t"In {directory}, the classes could be {format_list(sorted(class_names))}, or the subdirectories "
                    t"of {node.name!r}, which has nearly all the images. Choose with {CLASSES_LAYOUT}, "
                    t"or pass {directory / node.name} as the data."
                )

    def _check_shared_subdirectories(self, parent: DirectoryNode, class_nodes: list[DirectoryNode]) -> None:
        """Raise if the subdirectories that `class_nodes` have in common are as likely to be the classes."""
        name_sets = [{name for name, child in node.children.items() if not child.split} for node in class_nodes]
        shared_names = sorted(
            name for name in set().union(*name_sets) if sum(name in names for names in name_sets[:50]) > 1
        )
        if len(shared_names) < 2 or any(names.isdisjoint(shared_names) for names in name_sets):
            return
        if not any(map(could_be_class_name, shared_names)):
            return
        class_names = sorted(node.name for node in class_nodes)
        are_batches = are_sequence_names(shared_names) or (are_integers(shared_names) and "0" not in shared_names)
        if are_sequence_names(class_names) or not are_batches:
            raise UserError(
                t"In {self._root / parent.path}, the classes could be {format_list(class_names)}, or "
                t"{format_list(shared_names)}, which are inside each. Choose the outer directories with "
                t"{DIRECTORIES_LAYOUT}, or the inner ones with {_INNERMOST_DIRECTORY_PATTERN}."
            )


def _is_dummy_class(name: str) -> bool:
    """Return whether `name` exists only for loaders that require a class directory, like `test/unknown`."""
    return is_placeholder(name) or has_unlabelled_word(name) or bool(parse_split(name)) or name == "0"


def _collect_splits(node: DirectoryNode) -> set[str]:
    return {descendant.split for descendant in node.iter_nodes() if descendant.split}


def _has_classes_in_splits(node: DirectoryNode) -> bool:
    split_nodes = (descendant for descendant in node.iter_nodes() if descendant.split)
    return any(could_be_class_name(name) for split_node in split_nodes for name in split_node.children)
