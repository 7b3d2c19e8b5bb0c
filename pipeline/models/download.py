"""Downloading pretrained weights from Hugging Face."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from pipeline.common.download_errors import describe_download_failure
from pipeline.common.errors import Setting, UserError
from pipeline.common.logging import logger

HUB_FILE_NAME = "model.safetensors"
_MAX_TIMEOUT_SECONDS = 86_400  # the HTTP client overflows at 2**31 ms, which users exceed to mean "no timeout"
_SHA256_PATTERN = re.compile("[0-9a-f]{64}")


def download_weights(repository: str, revision: str) -> Path:
    """Return the path of the weights in the Hugging Face cache. The network is used only on a cache miss.

    A file whose SHA-256 differs from the published one is deleted, whether it is new or cached.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, is_offline_mode

    with suppress(OSError):
        path = Path(hf_hub_download(repository, HUB_FILE_NAME, revision=revision, local_files_only=True))
        # The cache names a file by its published hash, unless the file system has no symbolic links.
        if not _delete_if_corrupt(path, path.resolve().name):
            return path
        logger.warning(f"The cached weights of {repository} had the wrong SHA-256 checksum and were deleted.")
    if is_offline_mode():
        raise _create_error(repository, revision, "they are not cached, and HF_HUB_OFFLINE forbids downloads.")
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    url = hf_hub_url(repository, HUB_FILE_NAME, revision=revision)
    try:
        # Unlike hf_hub_download, this request is not retried for minutes, and its error keeps the cause.
        metadata = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        path = Path(hf_hub_download(repository, HUB_FILE_NAME, revision=revision))
    except Exception as error:  # the client raises several unrelated exception types
        raise _create_error(repository, revision, describe_download_failure(error)) from None
    if _delete_if_corrupt(path, metadata.etag or ""):
        cause = f"the file's SHA-256 checksum is not {metadata.etag}, so it was deleted. Try again."
        raise _create_error(repository, revision, cause)
    return path


def _delete_if_corrupt(path: Path, expected_sha256: str) -> bool:
    """Return whether `path` has another hash, and if so delete it and its link target. Any other tag passes."""
    if not _SHA256_PATTERN.fullmatch(expected_sha256):
        return False
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() == expected_sha256:
            return False
    path.resolve().unlink()
    path.unlink(missing_ok=True)
    return True


def _create_error(repository: str, revision: str, cause: str) -> UserError:
    return UserError(
        t"Could not download the weights of {repository}: {cause}\nOr fetch "
        t"https://huggingface.co/{repository}/resolve/{revision}/{HUB_FILE_NAME}\n"
        t"elsewhere and pass it with {Setting('model.weights', 'FILE')}."
    )
