"""Extraction of untrusted zip and tar archives."""

import shutil
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from pipeline.common.cache import get_cached_directory
from pipeline.common.errors import UserError
from pipeline.common.logging import logger
from pipeline.data.readers.walk import MAX_DEPTH

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".txz")
MAX_FILE_COUNT = 20_000_000
_BLOCK_BYTES = 4096
_MIN_FREE_BYTES = 2**28
_ZIP_UTF8_FLAG = 0x800
_ZIP_UNICODE_PATH_FIELD = 0x7075

type _Member = tuple[str, int, IO[bytes]]  # name, size in bytes, content


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def get_extracted_directory(archive: Path) -> Path:
    """Return the cache directory with the contents of `archive`, extracting it on first use."""

    def populate_directory(directory: Path) -> None:
        logger.info(f"Unpacking {archive.name}")
        extract_archive(archive, directory)

    status = archive.stat()
    cache_key = [str(archive.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return get_cached_directory(cache_key, populate_directory)


def extract_archive(archive: Path, output_directory: Path) -> None:
    """Create `output_directory` and write the regular files of `archive` under it. No link is ever created."""
    output_directory.mkdir(parents=True)
    available_bytes = shutil.disk_usage(output_directory).free - _MIN_FREE_BYTES
    created_directories = {output_directory}
    is_zip = archive.name.lower().endswith(".zip")
    members = _iter_zip_members(archive, available_bytes) if is_zip else _iter_tar_members(archive)
    try:
        for index, (name, size, content) in enumerate(members):
            name = name.replace("\\", "/")
            _check_member_name(archive, name)
            available_bytes -= size + _BLOCK_BYTES
            if available_bytes < 0 or index >= MAX_FILE_COUNT:
                raise _make_size_error(archive)
            target = output_directory / name
            if target.parent not in created_directories:
                target.parent.mkdir(parents=True, exist_ok=True)
                created_directories.add(target.parent)
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)
    except UserError:
        raise
    except Exception as error:  # zipfile, tarfile and the decompressors raise many types on corrupt files
        reason = str(error).partition("\n")[0].rstrip(":") or "the file is truncated"
        raise UserError(f"Cannot unpack {archive}: {reason}. Download it again, or unpack it yourself.") from None


def _check_member_name(archive: Path, name: str) -> None:
    if name.startswith("/") or PureWindowsPath(name).drive or ".." in PurePosixPath(name).parts:
        raise UserError(f"Cannot unpack {archive}: its entry {name!r} points outside the output directory.")
    if name.count("/") >= MAX_DEPTH:
        raise UserError(f"Cannot unpack {archive}: it has directories nested past the limit of {MAX_DEPTH} deep.")


def _make_size_error(archive: Path) -> UserError:
    return UserError(
        f"Cannot unpack {archive}: it exceeds the free disk space or the limit of {MAX_FILE_COUNT:,} files. "
        "Free some space, or set STAGEFIT_CACHE to a directory on a larger disk."
    )


def _has_shift_jis_backslash(entry: zipfile.ZipInfo) -> bool:
    """Return whether a backslash byte in the entry's name is the second byte of a Shift-JIS character."""
    name = entry.orig_filename
    if entry.flag_bits & _ZIP_UTF8_FLAG or "\\" not in name:
        return False
    try:
        return name.encode("cp437").decode("cp932").count("\\") < name.count("\\")
    except UnicodeError:
        return False


def _decode_zip_name(entry: zipfile.ZipInfo, legacy_encoding: str) -> str:
    """Return the entry's name. macOS and Linux omit the UTF-8 flag; Windows tools may use an extra field."""
    if entry.flag_bits & _ZIP_UTF8_FLAG or entry.filename.isascii():
        return entry.filename
    extra = entry.extra
    while len(extra) >= 4:
        field_id, length = struct.unpack_from("<HH", extra)
        if field_id == _ZIP_UNICODE_PATH_FIELD:
            return extra[9 : 4 + length].decode()
        extra = extra[4 + length :]
    try:
        return entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.orig_filename.encode("cp437").decode(legacy_encoding, "replace")


def _iter_zip_members(archive: Path, max_total_bytes: int) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as zip_file:
        if sum(entry.file_size for entry in zip_file.infolist()) > max_total_bytes:
            raise _make_size_error(archive)
        legacy_encoding = "cp932" if any(map(_has_shift_jis_backslash, zip_file.infolist())) else "cp437"
        for entry in zip_file.infolist():
            if not entry.is_dir():
                with zip_file.open(entry) as content:
                    yield _decode_zip_name(entry, legacy_encoding), entry.file_size, content


def _iter_tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as tar_file:
        for member in tar_file:
            if member.issym():
                raise UserError(f"Cannot unpack {archive}: its entry {member.name!r} is a link. Unpack it yourself.")
            if not (member.isfile() or member.islnk()):
                continue
            try:
                content = tar_file.extractfile(member)  # a hard link reads its target entry
            except KeyError:
                raise UserError(f"Cannot unpack {archive}: its entry {member.name!r} links outside it.") from None
            if content is not None:
                size = tar_file.getmember(member.linkname).size if member.islnk() else member.size
                yield member.name, size, content
