import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from matplotlib import pyplot

from lrs import config, schedules
from lrs.callbacks import PolynomialDecay, StepDecay
from lrs.clr_callback import CyclicLR
from lrs.learningratefinder import LearningRateFinder
from pipeline.config import StageConfig
from pipeline.runs.schedules import create_schedule
from pipeline.runs.state import StageState

X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
Y = X @ np.array([[1], [2], [3], [4]], "float32")


def linear_model():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse")
    return model


def test_cycle_has_the_published_values():
    assert [CyclicLR().schedule(t) for t in (0, 1000, 2000, 4000)] == pytest.approx([0.001, 0.0035, 0.006, 0.001])
    assert CyclicLR(mode="triangular2").schedule(6000) == pytest.approx(0.0035)
    assert CyclicLR(0, 1, 2, mode="exp_range", gamma=0.5).schedule(2) == 0.25
    assert CyclicLR(0, 1, 2, scale_fn=lambda cycle: 1 / cycle).schedule(10) == pytest.approx(1 / 3)
    assert (config.BATCH_SIZE, config.STEP_SIZE, config.MIN_LR, config.MAX_LR) == (64, 8, 1e-5, 1e-2)


def test_decay_starts_where_the_hold_ends():
    assert [schedules.polynomial(t, rate=8, length=6, hold=2) for t in range(7)] == [8, 8, 8, 6, 4, 2, 0]
    assert PolynomialDecay(8, 4, power=2)(2) == 2
    assert [StepDecay(8, 0.5, 2)(epoch) for epoch in range(5)] == [8, 8, 4, 4, 2]


def test_cosine_one_cycle_and_warm_up():
    assert [schedules.cosine(t, rate=2, length=4) for t in (0, 2, 4)] == pytest.approx([2, 1, 0])
    assert [schedules.one_cycle(t, rate=25, length=8) for t in (0, 2, 5, 8)] == pytest.approx([1, 25, 12.5, 0])
    assert [schedules.warm_up(lambda t: 4, 3)(t) for t in range(5)] == [1, 2, 3, 4, 4]


def test_more_epochs_get_a_decay_of_their_own():
    schedule = create_schedule(StageConfig(learning_rate=4), StageState(segments=[(0, 2), (2, 3)], steps_per_epoch=2))
    assert [schedule(step) for step in range(6)] == [4, 3, 2, 1, 4, 2]


def test_callbacks_drive_a_plain_keras_model():
    model, cycle = linear_model(), CyclicLR(0.001, 0.003, step_size=2)
    model.fit(X, Y, batch_size=16, epochs=2, callbacks=[cycle], verbose=0)
    assert cycle.history["lr"] == pytest.approx([0.001, 0.002, 0.003, 0.002] * 2)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.002)
    model.fit(X, Y, epochs=2, callbacks=[PolynomialDecay(0.04, 4)], verbose=0)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.03)


@pytest.mark.parametrize("kind", ["arrays", "generator", "dataset"])
def test_finder_stops_at_divergence_and_leaves_no_trace(kind):
    model = linear_model()
    model.fit(X, Y, verbose=0)
    before = [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]
    source = {
        "arrays": (X, Y),
        "generator": ((X, Y) for _ in range(999)),
        "dataset": tf.data.Dataset.from_tensor_slices((X, Y)).batch(32),
    }[kind]
    finder = LearningRateFinder(model, beta=0.5)
    finder.find(source, 1e-4, 1e3, stepsPerEpoch=1.5, sampleSize=60, verbose=0)
    assert 20 < len(finder.lrs) < 60
    assert 0.01 < finder.suggest() < 1.5  # this problem diverges from a rate of about 1.5
    assert all(np.array_equal(a, b) for a, b in zip(before, (*model.variables, *model.optimizer.variables)))
    pyplot.figure()
    finder.plot_loss(skipBegin=2, title="$x")
    assert list(pyplot.gca().lines[0].get_xdata()) == finder.lrs[2:-1]


@pytest.mark.parametrize(("first_loss", "suggested"), [(1, 0.1 / 6), (5, 1e-3)])
def test_suggestion_is_below_the_turn_and_no_later_than_halfway_down_a_fall(first_loss, suggested):
    finder = LearningRateFinder(None)
    finder.lrs = list(np.logspace(-6, 0, 61))
    finder.losses = list(np.interp(range(61), [0, 20, 40, 50, 51, 60], [first_loss, first_loss, 1, 1, 9, 20]))
    assert finder.suggest() == pytest.approx(suggested, rel=0.05)


def test_one_hard_batch_does_not_lower_the_suggestion():
    finder = LearningRateFinder(None)
    finder.lrs, finder.losses = list(np.logspace(-6, 0, 61)), [1.0] * 51 + [9.0] * 10
    finder.losses[25] = 1.5
    assert finder.suggest() == 0.017  # a sixth of 0.1, the last rate before the rise


def test_finder_smooths_batch_losses_and_stops_on_nan():
    finder, losses = LearningRateFinder(None, beta=0.5), iter([4, 1, math.nan])
    finder.sweep(lambda rate: next(losses), 1, 1000, 4)
    assert (finder.lrs, finder.losses) == (pytest.approx([1, 10]), pytest.approx([4, 2]))
