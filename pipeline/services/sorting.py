"""Copying or linking images into a directory for each predicted label. No file is ever moved or overwritten."""

import hashlib
import itertools
import re
import shutil
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pipeline.common.errors import Argument, UserError

UNSURE_DIRECTORY = "unsure"
UNFAMILIAR_DIRECTORY = "unfamiliar"
_UNSAFE_CHARACTERS = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]|^[. ]|[. ]$')
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_COPY_INDICES = re.compile(r"( \(\d+\))+$")
_MAX_NAME_BYTES = 200


class ImageSorter:
    """Writes images into subdirectories of `output_directory`, as symbolic links if `link` is true."""

    def __init__(self, output_directory: Path, classes: Iterable[str], link: bool) -> None:
        self.output_directory = output_directory
        self.counts: Counter[str] = Counter()
        """The image count of each subdirectory."""
        self._link = link
        self._directory_name_by_label: dict[str, str] = {}
        self._used_directory_names = {UNSURE_DIRECTORY, UNFAMILIAR_DIRECTORY}
        self._file_name_counts: Counter[tuple[str, str]] = Counter()
        self._existing_images: dict[Path, _ExistingImages] = {}
        for label in classes:  # so that a class's directory does not depend on the order of the images
            self._get_directory_name(label)

    def add_image(self, image_path: Path, labels: list[str], familiar: bool | None) -> None:
        """Add the image to the directory of each label, to `unsure` if `labels` is empty, or to `unfamiliar`."""
        if familiar is False:
            directory_names = [UNFAMILIAR_DIRECTORY]
        else:
            directory_names = [self._get_directory_name(label) for label in labels] or [UNSURE_DIRECTORY]
        for directory_name in directory_names:
            directory = self.output_directory / directory_name
            try:
                directory.mkdir(parents=True, exist_ok=True)
                self._write_image(image_path, directory)
            except OSError as error:
                advice = t"Try without {Argument('link')}, or give" if self._link else t"Give"
                raise UserError(
                    t"Cannot put {image_path} in {directory}: {error.strerror}. "
                    t"{advice} {Argument('sort')} another directory."
                ) from None
            self.counts[directory_name] += 1

    def _get_directory_name(self, label: str) -> str:
        """Return a name that is valid and unique on every file system, assigning it on first use."""
        if label not in self._directory_name_by_label:
            safe_name = _UNSAFE_CHARACTERS.sub("_", _truncate_name(label)) or "_"
            if _RESERVED_ON_WINDOWS.fullmatch(safe_name):
                safe_name = f"_{safe_name}"
            candidates = (_append_copy_index(safe_name, copy_index) for copy_index in itertools.count(1))
            unique_name = next(name for name in candidates if _normalize_name(name) not in self._used_directory_names)
            self._directory_name_by_label[label] = unique_name
            self._used_directory_names.add(_normalize_name(unique_name))
        return self._directory_name_by_label[label]

    def _write_image(self, image_path: Path, directory: Path) -> None:
        """Use the first file name that is free, unless `directory` holds this image from an earlier sort."""
        if directory not in self._existing_images:
            self._existing_images[directory] = _ExistingImages(directory)
        if self._existing_images[directory].claim_copy(image_path):
            return
        while True:
            self._file_name_counts[directory.name, image_path.name] += 1
            copy_index = self._file_name_counts[directory.name, image_path.name]
            stem = image_path.stem if copy_index == 1 else _truncate_name(image_path.stem)
            target_path = directory / (_append_copy_index(stem, copy_index) + image_path.suffix)
            with suppress(FileExistsError):
                if self._link:
                    target_path.symlink_to(image_path.resolve())
                else:
                    _copy_exclusively(image_path, target_path)
                return


class _ExistingImages:
    """The files that a directory held before this sort. Each accounts for one input with its base name and content."""

    def __init__(self, directory: Path) -> None:
        self._unread_paths: dict[str, list[Path]] = defaultdict(list)
        self._digest_counts: dict[str, Counter[bytes]] = {}
        for path in directory.iterdir():
            self._unread_paths[_get_base_name(path)].append(path)

    def claim_copy(self, image_path: Path) -> bool:
        """Return whether an unclaimed copy of the image exists, under any copy index."""
        base_name = _get_base_name(image_path)
        if paths := self._unread_paths.pop(base_name, None):
            self._digest_counts[base_name] = Counter(_compute_file_digest(path) for path in paths if path.is_file())
        digest_counts = self._digest_counts.get(base_name)
        if not digest_counts:
            return False
        digest = _compute_file_digest(image_path)
        if not digest_counts[digest]:
            return False
        digest_counts[digest] -= 1
        return True


def _get_base_name(path: Path) -> str:
    """Return a name that an image shares with every copy that sorting makes of it."""
    stem = _truncate_name(_COPY_INDICES.sub("", path.stem))
    return _normalize_name(stem + path.suffix)


def _compute_file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _copy_exclusively(source_path: Path, target_path: Path) -> None:
    """Raise `FileExistsError` if `target_path` exists, and leave no partial copy after a failure."""
    with source_path.open("rb") as source, target_path.open("xb") as target:
        try:
            shutil.copyfileobj(source, target)
            target.flush()
        except BaseException:
            try:
                target.close()
            finally:
                target_path.unlink()
            raise


def _truncate_name(name: str) -> str:
    return name.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")


def _append_copy_index(name: str, copy_index: int) -> str:
    return name if copy_index == 1 else f"{name} ({copy_index})"


def _normalize_name(name: str) -> str:
    """Return the form in which the file systems of macOS and Windows compare names."""
    return unicodedata.normalize("NFC", name).casefold()
