"""Detection of local file systems."""

from pathlib import Path

_MOUNT_TABLE = Path("/proc/self/mounts")
_LOCAL_TYPES = {"ext2", "ext3", "ext4", "xfs", "btrfs", "bcachefs", "zfs", "f2fs", "tmpfs", "overlay"}


def is_known_local(path: Path) -> bool:
    """Return whether `path` is certainly on a local disk. Only Linux is asked, so elsewhere this is False."""
    if not _MOUNT_TABLE.exists():
        return False
    type_by_mount_point = {}
    for line in _MOUNT_TABLE.read_text(errors="surrogateescape").splitlines():
        _, mount_point, file_system_type, *_ = line.split(" ")
        type_by_mount_point[Path(mount_point.replace("\\040", " "))] = file_system_type
    resolved_path = path.resolve()
    for directory in (resolved_path, *resolved_path.parents):
        if directory in type_by_mount_point:
            return type_by_mount_point[directory] in _LOCAL_TYPES
    return False
