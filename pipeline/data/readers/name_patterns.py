"""Heuristics on the words in the name of a directory, a file or a column."""

import functools
import re
from collections.abc import Collection, Iterable

_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainset", "trainingset", "traindata", "trainval", "trainlist"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "valset", "validset", "validationset"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "testdata", "testlist", "eval", "evaluation"), "test"),
}


def parse_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Words for a directory of images that do not describe the images' content.
_CONTAINER_WORDS = parse_word_set("images imgs img dataset datasets jpegimages batch chunk shard fold")
# The additional words are also class names in some data sets.
_GENERIC_WORDS = _CONTAINER_WORDS | parse_word_set(
    "image photo photos picture pictures pics data set sets file files folder dir part split all raw original "
    "jpg jpeg png my new final sample samples public private extra full resized v of"
)
_UNLABELLED_WORDS = parse_word_set("unlabeled unlabelled unsorted pred predict prediction predictions inference")
_PROJECT_DIRECTORY_NAMES = parse_word_set(
    "doc docs assets figures figs plots results output outputs logs examples screenshots static"
)
_LABEL_WORDS = parse_word_set(
    "label labels labeled labelled class classes annotation annotations anno annos truth groundtruth gt"
)
_PLACEHOLDER_PATTERN = re.compile(
    r"unknown|un(labell?ed|sorted|classified|categori[sz]ed|assigned)|no[ _-]?(label|class)s?|not[ _-]?labell?ed"
    r"|none|null|nan|n/?a|#n/a|other|misc|to[ _-]?(do|label|sort)|tbd"
    r"|new folder.*|untitled.*|\?+|-1?|background.*",
    re.IGNORECASE,
)
_SHARD_OR_SUBJECT_PATTERN = re.compile(
    r"(part|shard|batch|chunk|fold|patient|subject|subj|sub|participant|study|session)[ _-]?\d+", re.IGNORECASE
)


def tokenize_name(name: str) -> list[str]:
    """Return the case-folded words of `name`: `SegTrain_2` gives seg, train and 2."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def normalize_name(name: str) -> str:
    """Return `name` case-folded, with only its letters and digits."""
    return re.sub(r"[\W_]", "", name.casefold())


@functools.lru_cache(maxsize=2**14)
def parse_split(name: str) -> str:
    """Return the only split that `name` mentions, or "". Training and validation together count as "train"."""
    splits = {_SPLIT_BY_WORD[word] for word in tokenize_name(name) if word in _SPLIT_BY_WORD}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else ""


def is_trainval_name(name: str) -> bool:
    return "trainval" in normalize_name(name)


def remove_split_words(name: str) -> str:
    """Return `cat` for `cat_train`."""
    parts = re.split(r"([^\W\d_][a-z]+|[A-Z]+(?![a-z]))", name)
    return "".join(part for part in parts if part.casefold() not in _SPLIT_BY_WORD).strip(" _-.")


def is_split_name(name: str) -> bool:
    """Return whether `name` denotes a split and nothing else: true for `test_set`, false for `test_tube`."""
    if not parse_split(name):
        return False
    return all(word in _SPLIT_BY_WORD or _is_generic_word(word) for word in tokenize_name(name))


def ends_with_test_word(name: str) -> bool:
    """Return true for `leaves_test` and `Leaf Test Set`, and false for `test_tube`."""
    return [_SPLIT_BY_WORD.get(word) for word in tokenize_name(name) if not _is_generic_word(word)][-1:] == ["test"]


def is_container_name(name: str) -> bool:
    """Return whether `name` cannot be a class, like `images` or `batch_2`."""
    words = tokenize_name(name)
    return not _CONTAINER_WORDS.isdisjoint(words) and all(map(_is_generic_word, words))


def is_generic_name(name: str) -> bool:
    """Return whether `name` is a class only if its siblings are classes, like `photos`."""
    words = tokenize_name(name)
    return not _GENERIC_WORDS.isdisjoint(words) and all(map(_is_generic_word, words))


def could_be_class_name(name: str) -> bool:
    return bool(name) and not is_generic_name(name) and not is_split_name(name)


def _is_generic_word(word: str) -> bool:
    return word in _GENERIC_WORDS or word.isdecimal()


def has_unlabelled_word(name: str) -> bool:
    return not _UNLABELLED_WORDS.isdisjoint(tokenize_name(name))


def has_label_word(name: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(tokenize_name(name))


def is_project_directory_name(name: str) -> bool:
    """Return whether `name` is usual for a directory of images that are not samples, like `docs`."""
    return name.casefold() in _PROJECT_DIRECTORY_NAMES


def is_placeholder(name: str) -> bool:
    """Return whether `name` stands for a missing label, like `unknown` or `n/a`."""
    return bool(_PLACEHOLDER_PATTERN.fullmatch(name))


def are_sequence_names(names: Collection[str]) -> bool:
    """Return whether `names` differ only in a number or a last letter, like those of days, sites and batches.

    Small integers without a word are class indices, so they do not count.
    """
    if all(name.isdecimal() for name in names):
        return any(len(name.lstrip("0")) > len(str(10 * len(names))) for name in names)
    stems = {re.sub(r"\d+|(?<=[ _-])[a-z]$", "", name.casefold()) for name in names}
    return len(names) > 1 and len(stems) == 1 and not has_label_word(stems.pop())


def are_shard_or_subject_names(names: Collection[str]) -> bool:
    return bool(names) and all(map(_SHARD_OR_SUBJECT_PATTERN.fullmatch, names))


def are_integers(values: Iterable[str]) -> bool:
    return all(value.removeprefix("-").isdecimal() for value in values)
