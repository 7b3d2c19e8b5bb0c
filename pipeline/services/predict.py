"""Batch prediction. Results are streamed, so a directory of any size fits in memory."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.common.errors import Argument, UserError
from pipeline.common.interrupts import Interrupted, defer_interrupts
from pipeline.common.logging import logger
from pipeline.data.decode import ImageDecodeError
from pipeline.inference.predictor import InferenceResult, Predictor, expand_image_paths
from pipeline.reporting.predictions import get_prediction_cells, get_sort_directories
from pipeline.services import watching
from pipeline.services.prediction_csv import Row, append_csv_row, check_csv_replaceable, replace_csv
from pipeline.services.sorting import ImageSorter
from pipeline.tasks import Prediction

DEFAULT_TOP_COUNT = 3
_REQUIRED_JSON_KEYS = ("path", "label", "probability", "top", "familiar")


class PredictionJob:
    """A model applied to image files and directories. The counts grow as predictions are consumed."""

    def __init__(
        self,
        model_path: Path,
        input_paths: list[Path],
        top_count: int,
        csv_path: Path | None = None,
        sort_directory: Path | None = None,
        link: bool = False,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        """Load the model and validate the arguments. Nothing is written yet."""
        if link and not sort_directory:
            raise UserError(t"{Argument('link')} applies only to sorting. Add {Argument('sort', 'DIR')}.")
        self.predictor = Predictor(model_path, overrides)
        self.predictor.check_thresholds()
        self.csv_path = csv_path
        self.sorter = ImageSorter(sort_directory, self.predictor.classes, link) if sort_directory else None
        self.prediction_count = 0
        self.unfamiliar_count = 0
        self.skipped_paths: list[Path] = []
        """The files that could not be decoded."""
        self._input_paths = input_paths
        self._sort_directory = sort_directory
        self._top_count = top_count
        self._image_paths = self._list_images()
        if csv_path:
            check_csv_replaceable(csv_path)

    def stream_predictions(self) -> Generator[Prediction]:
        """Yield a prediction for each readable image, after sorting the image and writing its CSV row.

        The CSV file is replaced only when the generator is exhausted. Raises `UserError` if no image is readable.
        """
        with replace_csv(self.csv_path) if self.csv_path else nullcontext() as write_row:
            for path, result in self.predictor.stream_results(self._image_paths, self._load_or_skip_image):
                yield self._record_result(path, result, write_row)
            if not self.prediction_count:
                raise UserError(f"Found no readable image in {', '.join(map(str, self._input_paths[:3]))}.")

    def watch_predictions(self, journal_path: Path | None = None) -> Generator[Prediction]:
        """Yield a prediction for each complete file that the journal lacks, until a signal raises `Interrupted`.

        Rows are appended to the CSV file. A file enters the journal when the consumer asks for the next prediction, so
        a crash repeats at most one answer and loses none.
        """
        if journal_path is None:
            job_paths = [self.predictor.path, self.csv_path, self._sort_directory, *self._input_paths]
            journal_path = watching.get_default_journal_path(job_paths)
        write_row = partial(append_csv_row, self.csv_path) if self.csv_path else None
        with watching.open_journal(journal_path) as journal:
            logger.info(f"Watching {', '.join(map(str, self._input_paths))}. Answered files go in {journal_path}")
            for versions in watching.watch_files(self._list_images, journal):
                for path, result in self.predictor.stream_results(versions, self._load_or_skip_image):
                    if watching.read_file_version(path) != versions[path]:
                        continue  # it changed while it was read, and a later scan finds the new version
                    with defer_interrupts() as received_signals:
                        yield self._record_result(path, result, write_row)
                        journal.record_answer(path, versions[path])
                    if received_signals:
                        raise Interrupted(received_signals[0])

    def _list_images(self) -> Iterable[Path]:
        if self._sort_directory:
            return _list_images_to_sort(self._input_paths, self._sort_directory)
        return expand_image_paths(self._input_paths)

    def _record_result(
        self, path: Path, result: InferenceResult, write_row: Callable[[Row], None] | None
    ) -> Prediction:
        """Sort the image, write its CSV row and count it."""
        task = self.predictor.task
        prediction = self.predictor.create_prediction(str(path), result, self._top_count)
        if self.sorter:
            labels = get_sort_directories(task, result.outputs, self.predictor.thresholds)
            self.sorter.add_image(path, labels, result.familiar)
        if write_row:
            familiar = None if prediction.familiar is None else int(prediction.familiar)
            write_row({"path": prediction.path} | get_prediction_cells(task, prediction) | {"familiar": familiar})
        self.prediction_count += 1
        if result.familiar is False:
            self.unfamiliar_count += 1
        return prediction

    def _load_or_skip_image(self, path: Path) -> np.ndarray | None:
        try:
            return self.predictor.load_pixels(path)
        except ImageDecodeError as error:
            self.skipped_paths.append(path)
            logger.warning(f"Skipped {error}")
            return None


def serialize_prediction(prediction: Prediction) -> dict[str, Any]:
    """Return an element of `predict --json` and of the server's response.

    The fields of other tasks, which are None, are omitted.
    """
    fields = {key: value for key, value in vars(prediction).items() if key in _REQUIRED_JSON_KEYS or value is not None}
    return fields | {"top": [class_probability._asdict() for class_probability in prediction.top]}


def _list_images_to_sort(input_paths: list[Path], sort_directory: Path) -> list[Path]:
    """List every image before any is copied, except the output of an earlier sort inside an input directory."""
    resolved_directory = sort_directory.resolve()
    image_paths = []
    for input_path in input_paths:
        if input_path.resolve() == resolved_directory:
            raise UserError(
                t"{sort_directory} contains the input images. "
                t"Sort into another directory, such as {Argument('sort', sort_directory / 'sorted')}."
            )
        contains_output = resolved_directory.is_relative_to(input_path.resolve())
        for image_path in expand_image_paths([input_path]):
            if not (contains_output and image_path.parent.resolve().is_relative_to(resolved_directory)):
                image_paths.append(image_path)
    return image_paths
