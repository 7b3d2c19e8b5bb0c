"""A running labelling session. One thread extracts features, and another refits the model after each decision."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from pipeline.analysis.label_issues import rank_label_issues
from pipeline.common.errors import UserError
from pipeline.common.logging import logger
from pipeline.data.manifest import Sample
from pipeline.services.labelling.batches import Ranking, rank_images, select_reserved_indices
from pipeline.services.labelling.decisions import (
    DecisionReplayer,
    Decisions,
    count_classes,
    get_labels,
    normalize_label,
)
from pipeline.services.labelling.embedding import Embedding
from pipeline.services.labelling.extraction import ExtractionProgress, stream_embeddings
from pipeline.services.labelling.finishing import Finisher
from pipeline.services.labelling.journal import Journal, JournalRow
from pipeline.services.labelling.learner import Estimate, LiveModel, Trend, estimate_accuracy, measure_trend
from pipeline.services.labelling.project import Project, open_project
from pipeline.services.labelling.tables import LabelTable, format_corrections_table, format_label_table
from pipeline.tasks import Calibration

_FIRST_BATCH_TIMEOUT_SECONDS = 2
_REFIT_TIMEOUT_SECONDS = 1
_REFIT_DELAY_SECONDS = 0.04  # so that the response to a decision does not compete with the refit for the GIL


class ConflictError(UserError):
    """Another tab made a decision that the caller has not seen."""


class Analysis(NamedTuple):
    """What the learner derived from the decisions up to `revision`."""

    revision: int = -1
    ranking: Ranking | None = None
    estimate: Estimate | None = None
    trend: Trend | None = None
    issue_indices: tuple[int, ...] = ()
    """Images whose label the model disputes, likeliest error first."""


class SessionState(NamedTuple):
    """An immutable snapshot, which any thread may read."""

    revision: int
    decisions: Decisions
    can_undo: bool
    unmatched_paths: list[str]
    progress: ExtractionProgress
    analysis: Analysis
    error: str


class LabellingSession:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.finisher = Finisher(project)
        labels = project.initial_labels
        unlabelled_indices = [index for index, sample in enumerate(project.samples) if sample.path not in labels]
        self.reserved_indices = frozenset(select_reserved_indices(unlabelled_indices))
        self._journal = Journal(project.directory / "decisions.jsonl")
        self._replayer = DecisionReplayer(project)
        self._decisions = self._replayer.replay_entries(self._journal.entries)
        self._progress = ExtractionProgress(0, {}, project.config, None)
        self._embedding: Embedding | None = None
        self._analysis = Analysis()
        self._error = ""
        self._is_closed = False
        self._first_batch_deadline = time.monotonic() + _FIRST_BATCH_TIMEOUT_SECONDS
        self._condition = threading.Condition()

    def wait_for_model(self) -> SessionState:
        """Return a snapshot once the model has learned the latest decision, or after a short timeout.

        Only the first seconds of a session wait for features. Without them, images are offered one at a time.
        """
        with self._condition:
            timeout = _REFIT_TIMEOUT_SECONDS if self._embedding else self._first_batch_deadline - time.monotonic()
            self._condition.wait_for(lambda: self._analysis.revision == self._journal.revision or self._error, timeout)
            return self.get_state()

    def get_state(self) -> SessionState:
        with self._condition:
            return SessionState(
                self._journal.revision,
                self._decisions,
                bool(self._journal.entries),
                sorted(self._replayer.unmatched_paths),
                self._progress,
                self._analysis,
                self._error,
            )

    def record_labels(self, labels: Mapping[int, str], seen_revision: int) -> None:
        """Write one decision, by image index, to disk. It never replaces one made after `seen_revision`."""
        with self._condition:
            classes = list(count_classes(self._decisions, self.project.task_name))
            rows = []
            for index, label in labels.items():
                path = self.project.samples[index].path
                previous = self._decisions.get(index)
                if previous and previous.revision > seen_revision:
                    raise ConflictError(f"Another tab has just decided {path}.")
                size = self._replayer.get_file_size(index)
                if size is None:
                    raise UserError(f"{self.project.root / path} is missing.")
                is_check = previous.is_check if previous else index in self.reserved_indices
                normalized_label = normalize_label(label, self.project.task_name, classes)
                rows.append(JournalRow(path=path, size=size, label=normalized_label, is_check=is_check))
            self._journal.append_rows(rows)
            self._decisions = dict(self._decisions)
            self._replayer.apply_entry(self._decisions, self._journal.entries[-1])
            self._condition.notify_all()

    def undo_decision(self, seen_revision: int) -> list[int]:
        """Undo the last decision, and return the indices of its images."""
        with self._condition:
            if seen_revision != self._journal.revision:
                raise ConflictError("Another tab has just made a decision, so nothing was undone.")
            if not self._journal.entries:
                raise UserError("There is no decision to undo.")
            entry = self._journal.undo_last_entry()
            self._decisions = self._replayer.replay_entries(self._journal.entries)
            self._condition.notify_all()
            return self._replayer.list_indices(entry)

    def format_table(self, state: SessionState) -> LabelTable:
        embedding = self._embedding
        return format_label_table(self.project, state.decisions, embedding.group_ids if embedding else None)

    def start_training(self) -> None:
        state = self.get_state()
        if len(set(get_labels(state.decisions).values())) < (1 if self.project.task_name == "anomaly" else 2):
            raise UserError("Training needs at least two different labels. Label more images first.")
        if not self.project.settings.extends_run:
            table = self.format_table(state)
        elif state.can_undo:
            table = format_corrections_table(self.project, state.decisions)
        else:
            raise UserError("The run already has these labels. Make a decision first.")
        self.finisher.start_training(table, state.revision)

    @contextmanager
    def run_workers(self) -> Iterator[None]:
        threads = [
            threading.Thread(target=self._run_worker, args=[work], daemon=True)
            for work in (self._extract_features, self._refit_on_change)
        ]
        with threadpool_limits(1, "blas"):  # BLAS threads would spin against the feature extraction
            for thread in threads:
                thread.start()
            try:
                yield
            finally:
                with self._condition:
                    self._is_closed = True
                    self._condition.notify_all()
                self.finisher.stop_training()
                for thread in threads:
                    thread.join(timeout=5)  # a download of weights cannot be interrupted

    def _run_worker(self, work: Callable[[], None]) -> None:
        """A failure stops the suggestions and is shown on the page. Labelling goes on."""
        try:
            work()
        except Exception as error:
            logger.error(f"Suggestions have stopped: {error}")
            with self._condition:
                self._error = str(error) or repr(error)
                self._condition.notify_all()

    def _extract_features(self) -> None:
        with closing(stream_embeddings(self.project)) as stream:
            for progress in stream:
                with self._condition:
                    if self._is_closed:
                        return
                    self._progress = progress
                    self._embedding = progress.embedding or self._embedding
                    self._condition.notify_all()

    def _is_analysis_stale(self) -> bool:
        ranking = self._analysis.ranking
        is_current = (
            ranking and ranking.embedding is self._embedding and self._analysis.revision == self._journal.revision
        )
        return self._embedding is not None and not is_current

    def _refit_on_change(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._is_closed or self._is_analysis_stale())
            time.sleep(_REFIT_DELAY_SECONDS)
            with self._condition:
                embedding = self._embedding
                if self._is_closed or embedding is None:
                    return
                state = self.get_state()
            analysis = _analyze_state(state, embedding, self.project.task_name)
            with self._condition:
                self._analysis = analysis
                self._condition.notify_all()


def _analyze_state(state: SessionState, embedding: Embedding, task_name: str) -> Analysis:
    labels = {
        index: label for index, label in get_labels(state.decisions).items() if index not in state.progress.failures
    }
    ranking = rank_images(embedding, labels, "single" if task_name == "anomaly" else task_name)
    model = ranking.model
    if model is None:
        return Analysis(state.revision, ranking)
    check_indices = {index for index, decision in state.decisions.items() if decision.is_check}
    estimate = estimate_accuracy(model, check_indices, embedding.group_ids)
    return Analysis(
        state.revision, ranking, estimate, measure_trend(model), _rank_disputed_labels(model, state.decisions)
    )


def _rank_disputed_labels(model: LiveModel, decisions: Decisions) -> tuple[int, ...]:
    """Spot checks are left out: correcting only those that the model disputes would flatter the estimate."""
    indices = [index for index in model.labels if not (decisions[index].is_check or decisions[index].is_confirmed)]
    if not indices:
        return ()
    samples = [Sample("", model.labels[index]) for index in indices]
    issues = rank_label_issues(model.task, Calibration(), samples, model.outputs[indices])
    scores = {index: issue.score for index, issue in zip(indices, issues) if issue.suggestion != issue.label}
    return tuple(sorted(scores, key=scores.__getitem__, reverse=True))


@contextmanager
def open_session(
    run_path: Path,
    source: Path | None = None,
    config: str | None = None,
    overrides: list[str] | None = None,
    ignores_labels: bool = False,
) -> Iterator[LabellingSession]:
    """Yield a session on the images of `source`, or on those that the run directory names."""
    with open_project(run_path, source, config, overrides or [], ignores_labels) as project:
        session = LabellingSession(project)
        with session.run_workers():
            yield session
