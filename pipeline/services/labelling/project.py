"""What a labelling session works on: its run directory, its settings and its images."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from pipeline.common.atomic import write_atomic
from pipeline.common.errors import Argument, UserError
from pipeline.config import Config
from pipeline.config.loading import parse_overrides
from pipeline.data.corrections import read_corrections
from pipeline.data.dataset import apply_split_settings
from pipeline.data.decode import is_image_file
from pipeline.data.manifest import Manifest, NoLabelsError, Sample
from pipeline.data.readers.auxiliary_images import find_auxiliary_images
from pipeline.data.readers.layouts import check_outside_data, get_data_root, read_manifest
from pipeline.data.readers.walk import list_images
from pipeline.runs.correction_history import list_correction_tables
from pipeline.runs.directory import RunDirectory
from pipeline.runs.plan import build_checked_config

LABELLING_DIRECTORY = "labelling"
DEFAULT_CONFIG = "fast"
MAX_IMAGE_COUNT = 50_000
_SETTINGS_FILE = "settings.json"


class SessionSettings(BaseModel):
    """The arguments of the command. They are stored, so that a later command needs only the run directory."""

    images: list[str] = []
    """From `RunDirectory.create_references`."""
    earlier_images: list[list[str]] = []
    """Other directories that were given for a trained run. Their images stay listed, so that their labels count."""
    config: str | None = None
    overrides: list[str] = []
    ignores_labels: bool = False
    extends_run: bool = False
    """Whether the directory held a trained run first. That run is then never trained again in place."""


@dataclass(frozen=True)
class Project:
    run_path: Path
    settings: SessionSettings
    config: Config
    task_name: str
    root: Path
    samples: list[Sample]
    """Every image, in a pseudorandom order of its path."""
    initial_labels: dict[str, str]
    """By path, the labels that the data or the run came with."""
    description: str

    @property
    def directory(self) -> Path:
        return self.run_path / LABELLING_DIRECTORY


@contextmanager
def open_project(
    run_path: Path, source: Path | None, config: str | None, overrides: list[str], ignores_labels: bool
) -> Iterator[Project]:
    """List the images, store the arguments in the run directory, and lock it against other labelling sessions."""
    run_directory = RunDirectory(run_path.expanduser().absolute())
    directory = run_directory.path / LABELLING_DIRECTORY
    settings = _merge_settings(run_directory, source, config, overrides, ignores_labels)
    source = run_directory.resolve_reference(settings.images) if settings.images else None
    check_outside_data(run_directory.path, source, "run")
    if settings.extends_run:
        project = _load_run_project(run_directory, settings, source)
    elif source:
        project = _load_new_project(run_directory, settings, source)
    else:
        raise UserError(f"{run_path} is not a run directory, so it needs IMAGES: expected a directory of images.")
    if not project.samples:
        raise UserError(f"Found no image in {source}.")
    if len(project.samples) > MAX_IMAGE_COUNT:
        raise UserError(f"Found {len(project.samples):,} images, over the limit of {MAX_IMAGE_COUNT:,}. Give a subset.")
    if not directory.exists() or not run_directory.read_marker():
        with run_directory.lock():
            if not run_directory.read_marker():
                run_directory.update_marker()
            directory.mkdir(exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / ".lock", timeout=0))
        except Timeout:
            raise UserError(f"Another `stagefit label` is using {run_path}. Open its page, or stop it.") from None
        write_atomic(directory / _SETTINGS_FILE, settings.model_dump_json(indent=1))
        yield project


def _merge_settings(
    run_directory: RunDirectory, source: Path | None, config: str | None, overrides: list[str], ignores_labels: bool
) -> SessionSettings:
    path = run_directory.path / LABELLING_DIRECTORY / _SETTINGS_FILE
    if not path.is_file():
        settings = SessionSettings(extends_run=run_directory.last_path.exists())
    else:
        try:
            settings = SessionSettings.model_validate_json(path.read_bytes())
        except ValidationError:
            raise UserError(f"{path} is damaged. Restore it from a copy.") from None
    if source:
        source = source.expanduser()
        if not source.exists():
            raise UserError(f"{source} does not exist. Expected a directory of images.")
        previous_source = run_directory.resolve_reference(settings.images) if settings.images else source
        is_other_source = previous_source.exists() and not previous_source.samefile(source)
        if is_other_source and settings.extends_run:
            settings.earlier_images.append(settings.images)
        elif is_other_source:
            raise UserError(
                t"{run_directory.path} holds the labels of {previous_source}. Add the images to that directory, "
                t"or use {Argument('run', run_directory.get_next_free_path())}."
            )
        settings.images = run_directory.create_references(source)
    if config:
        settings.config = str(Path(config).absolute()) if Path(config).is_file() else config
    if not settings.extends_run:
        settings.config = settings.config or DEFAULT_CONFIG
    override_by_key = {override.partition("=")[0]: override for override in [*settings.overrides, *overrides]}
    settings.overrides = list(override_by_key.values())
    settings.ignores_labels |= ignores_labels
    return settings


def _load_new_project(run_directory: RunDirectory, settings: SessionSettings, source: Path) -> Project:
    config = build_checked_config(parse_overrides(settings.config, settings.overrides))
    if config.data.corrections:
        raise UserError("data.corrections needs a trained run. Train with it first, then label that run.")
    if not source.exists():
        raise UserError(f"The images are no longer at {source}. Give their new path as IMAGES.")
    root = get_data_root(source)
    manifest = None if settings.ignores_labels else _read_partial_manifest(source, config)
    if manifest:
        labels = {sample.path: sample.label for sample in manifest.samples}
        samples = [*_list_unlabelled_samples(manifest), *manifest.samples]
        task_name = manifest.choices["task"]
        description = " ".join([f"{len(labels):,} images came with labels.", *manifest.notes])
    else:
        labels = {}
        samples = [Sample(path, "") for path in _list_unlabelled_paths(root)]
        task_name = "single" if config.task == "auto" else config.task
        description = ""
    all_images = Manifest(root, "", _shuffle_samples(samples))
    apply_split_settings(all_images, config.data)
    return Project(run_directory.path, settings, config, task_name, root, all_images.samples, labels, description)


def _read_partial_manifest(source: Path, config: Config) -> Manifest | None:
    """Return None if `source` has no labels. Any number of its images may be unlabelled."""
    root = get_data_root(source)
    is_table = source.is_file() and root == source.parent
    try:
        return read_manifest(
            source, config.data, config.task, corrected_paths=() if is_table else set(list_images(root))
        )
    except NoLabelsError:
        return None
    except UserError as error:
        if is_table:
            raise
        raise UserError(t"{error}\nTo start with no labels, add {Argument('unlabelled', True)}.") from None


def _load_run_project(run_directory: RunDirectory, settings: SessionSettings, source: Path | None) -> Project:
    checkpoint = run_directory.read_trained_checkpoint()
    state = checkpoint.state
    config = state.resolve_config()
    build_checked_config(state.config.flatten(), parse_overrides(settings.config, settings.overrides))
    data_source = run_directory.get_data_source() or Path(state.source)
    check_outside_data(run_directory.path, data_source, "run")
    root = get_data_root(data_source).resolve()
    if source and not source.is_dir():
        raise UserError(f"{source} is not a directory. Expected a directory of images to add to the run's own.")
    manifest = _read_partial_manifest(data_source, config)
    new_samples = _list_unlabelled_samples(manifest) if manifest else []
    for directory in [*map(run_directory.resolve_reference, settings.earlier_images), source]:
        if directory and directory.is_dir():
            paths = _list_unlabelled_paths(directory)
            new_samples += [Sample(_get_relative_path(directory / path, root), "") for path in paths]
    tables = [str(path) for path in list_correction_tables(run_directory.path, state.config)]
    known_paths = [*read_corrections(tables), *(sample.path for sample in checkpoint.samples)]
    known_files = {os.path.normpath(root / path) for path in known_paths}
    new_samples = [sample for sample in new_samples if os.path.normpath(root / sample.path) not in known_files]
    labels = {sample.path: sample.label for sample in checkpoint.samples}
    samples = _shuffle_samples([*new_samples, *checkpoint.samples])
    description = f"{len(labels):,} images have labels from the run."
    return Project(run_directory.path, settings, config, state.task.name, root, samples, labels, description)


def _get_relative_path(file_path: Path, root: Path) -> str:
    """A relative path survives moving a common parent. A file on another drive has none."""
    is_same_drive = file_path.anchor == root.anchor
    return (file_path.relative_to(root, walk_up=True) if is_same_drive else file_path).as_posix()


def _list_unlabelled_paths(root: Path) -> list[str]:
    return _drop_auxiliary_images(root, list(list_images(root)))


def _drop_auxiliary_images(root: Path, paths: list[str]) -> list[str]:
    auxiliary_paths = find_auxiliary_images(root, paths).reason_by_path
    return [path for path in paths if path not in auxiliary_paths]


def _list_unlabelled_samples(manifest: Manifest) -> list[Sample]:
    root = manifest.root
    unused_paths = [entry.path for entry in manifest.excluded if not entry.labelled]
    unused_paths = [path for path in unused_paths if (root / path).is_file() and is_image_file(str(root / path))]
    labelled_paths = [sample.path for sample in manifest.samples]
    paths = set(_drop_auxiliary_images(root, sorted({*unused_paths, *labelled_paths}))) - set(labelled_paths)
    return [*(Sample(path, "") for path in paths), *manifest.unlabelled.values()]


def _shuffle_samples(samples: list[Sample]) -> list[Sample]:
    """Of two samples with one path, the later is kept. Adding images does not change the order of the others."""
    sample_by_path = {sample.path: sample for sample in samples if _is_utf8(sample.path)}
    return sorted(sample_by_path.values(), key=lambda sample: hashlib.sha256(sample.path.encode()).digest())


def _is_utf8(path: str) -> bool:
    """Training leaves out a file whose name is not UTF-8, so it is not offered."""
    return path.encode(errors="replace").decode() == path
