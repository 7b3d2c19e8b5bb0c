"""The learning-rate range test (Smith, 2017), with the signature of PyImageSearch's finder."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from lrs.plot import draw

_SAFETY_FACTOR = 6


class LearningRateFinder:
    """Trains at a geometrically growing rate and records `lrs` and the smoothed `losses`."""

    def __init__(self, model: keras.Model, stopFactor: float = 4, beta: float = 0.98) -> None:
        self.model = model
        self.stopFactor = stopFactor
        self.beta = beta
        self.lrs: list[float] = []
        self.losses: list[float] = []

    def find(
        self,
        trainData: Any,
        startLR: float,
        endLR: float,
        epochs: int | None = None,
        stepsPerEpoch: float | None = None,
        batchSize: int = 32,
        sampleSize: int = 2048,
        verbose: int = 1,
    ) -> None:
        """Sweep over `(x, y)` arrays, a generator or a dataset, leaving the model and its optimizer as they were.

        Without `epochs`, it plans as many as give `sampleSize` batch updates.
        """
        optimizer = getattr(self.model, "optimizer", None)
        if optimizer is None:
            raise ValueError("The model has no optimizer. Call model.compile(...) before find().")
        is_arrays = isinstance(trainData, tuple | list)
        if stepsPerEpoch is None:
            try:
                stepsPerEpoch = len(keras.tree.flatten(trainData)[0]) / batchSize if is_arrays else len(trainData)
            except TypeError:
                raise ValueError("trainData has no length, so stepsPerEpoch must be given.") from None
        steps_per_epoch = math.ceil(stepsPerEpoch)
        steps = steps_per_epoch * (epochs or math.ceil(sampleSize / steps_per_epoch))
        batches = _iterate_shuffled_batches(trainData, batchSize) if is_arrays else _iterate_repeatedly(trainData)
        first_batch = next(batches)
        batches = itertools.chain([first_batch], batches)
        if not self.model.built:
            self.model(first_batch[0])
        if not optimizer.built:
            optimizer.build(self.model.trainable_variables)
        variables = [*self.model.variables, *optimizer.variables]
        saved_values = [(variable, keras.ops.convert_to_numpy(variable).copy()) for variable in variables]
        progress_bar = keras.utils.Progbar(steps, verbose=verbose)

        def train_step(rate: float) -> float:
            optimizer.learning_rate = rate
            self.model.reset_metrics()  # or the loss would be a running mean
            loss = self.model.train_on_batch(*next(batches), return_dict=True)["loss"]
            progress_bar.add(1)
            return float(loss)

        try:
            self.sweep(train_step, startLR, endLR, steps)
        finally:
            for variable, value in saved_values:
                variable.assign(value)
            self.model.reset_metrics()
        if len(self.lrs) + 1 < steps:
            progress_bar.update(len(self.lrs), finalize=True)

    def sweep(self, train: Callable[[float], float], start: float, end: float, steps: int) -> None:
        """Run the test in a custom loop. `train(rate)` makes one update and returns that batch's loss."""
        if not 0 < start < end:
            raise ValueError(f"The rate must grow from a positive start, but goes from {start} to {end}.")
        self.lrs = []
        self.losses = []
        average = 0.0
        best_loss = math.inf
        for step, rate in enumerate(np.geomspace(start, end, steps).tolist(), 1):
            loss = train(rate)
            if not math.isfinite(loss):
                return
            average = self.beta * average + (1 - self.beta) * loss
            smoothed_loss = average / (1 - self.beta**step)
            self.lrs.append(rate)
            self.losses.append(smoothed_loss)
            if step > steps // 10:  # the first few averages are mostly noise
                if smoothed_loss > self.stopFactor * best_loss:
                    return
                best_loss = min(best_loss, smoothed_loss)

    def suggest(self) -> float:
        """Return an initial rate for a decay: a fraction of the rate at which the loss leaves its minimum.

        If the loss falls far before that, as a new head's does, it is at most the rate halfway down the fall.
        """
        if len(self.losses) < 5:
            raise ValueError("Too few losses were recorded. Call find() first, from a lower startLR.")
        skip_count = len(self.losses) // 10
        losses = np.array(self.losses[skip_count:])
        min_index = int(losses.argmin())
        # How far noise alone moves the average, judged by its steps at the first rates.
        noise = np.diff(losses[: len(losses) // 4 + 2]).std() / math.sqrt(2 * (1 - self.beta))
        margin = 0.05 * abs(losses[min_index]) + noise
        increases = losses[min_index:] - losses[min_index]
        # After divergence, dead units can return the loss to chance level. One hard batch is not divergence.
        max_batch_jump = np.abs(np.diff(losses[: len(losses) // 2 + 1])).max()
        is_before_divergence = np.maximum.accumulate(increases) <= 3 * margin + max_batch_jump
        edge_index = skip_count + min_index + np.flatnonzero(is_before_divergence & (increases <= margin))[-1]
        rate = self.lrs[edge_index] / _SAFETY_FACTOR
        decrease = losses[0] - losses[min_index]
        if decrease > 4 * margin:
            rate = min(rate, self.lrs[skip_count + int(np.argmax(losses <= losses[min_index] + decrease / 2))])
        return float(f"{rate:.2g}")

    def suggest_cycle(self) -> tuple[float, float]:
        """Return the bounds of a cycle, `base_lr` and `max_lr`."""
        high = self.suggest()
        return float(f"{high / 5:.2g}"), high

    def plot_loss(self, skipBegin: int = 10, skipEnd: int = 1, title: str = "") -> None:
        """Draw loss against rate on pyplot's current figure, ready for `plt.savefig`."""
        from matplotlib import pyplot

        visible_slice = slice(skipBegin, len(self.lrs) - skipEnd)
        draw(pyplot.gca(), self.lrs[visible_slice], self.losses[visible_slice], {"suggested": self.suggest()}, title)


def _iterate_shuffled_batches(arrays: Any, batch_size: int) -> Iterator[Any]:
    arrays = keras.tree.map_structure(np.asarray, tuple(arrays))
    row_count = len(keras.tree.flatten(arrays)[0])
    rng = np.random.default_rng(0)
    while True:
        for rows in np.split(rng.permutation(row_count), range(batch_size, row_count, batch_size)):
            yield keras.tree.map_structure(lambda array, rows=rows: array[rows], arrays)


def _iterate_repeatedly(source: Any) -> Iterator[Any]:
    while True:
        is_empty = True
        is_indexed = isinstance(source, keras.utils.PyDataset)
        for batch in (source[index] for index in range(len(source))) if is_indexed else source:
            is_empty = False
            yield batch
        if is_empty:
            raise ValueError("trainData ran out before the sweep ended. Make it repeat, or lower epochs.")
