"""Keras's optimizers, with the update of each variable as one fused operation.

Once features are cached, an update written as separate multiplications and additions costs more than the gradients.
"""

from typing import Any

import keras
import tensorflow as tf

from pipeline.config import StageConfig

_ADAMW_WEIGHT_DECAY = 0.01


class _GradientCentralization(keras.optimizers.Optimizer):
    """Keeps the mean of each column of one kernel constant.

    Pooled features are all positive, so an update that moves all of a unit's weights one way shifts its input for every
    image, and a ReLU unit dies. On InceptionV3's features, a third or more of the units die at useful rates.
    """

    centered_index: int | None = None
    """The kernel's index among the trainable variables."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if self._get_variable_index(variable) != self.centered_index:
            self._apply_update(gradient, variable, learning_rate)
            return
        previous_mean = tf.reduce_mean(variable, 0)
        self._apply_update(gradient - tf.reduce_mean(gradient, 0), variable, learning_rate)
        variable.assign(variable + (previous_mean - tf.reduce_mean(variable, 0)))


class FusedSGD(_GradientCentralization, keras.optimizers.SGD):
    def _apply_update(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if not self.momentum:
            keras.optimizers.SGD.update_step(self, gradient, variable, learning_rate)
            return
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=self.momentums[self._get_variable_index(variable)].value.handle,
            lr=tf.cast(learning_rate, variable.dtype),
            grad=gradient,
            momentum=tf.constant(self.momentum, variable.dtype),
            use_nesterov=self.nesterov,
        )


class FusedAdam(_GradientCentralization, keras.optimizers.Adam):
    def _apply_update(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        step = tf.cast(self.iterations + 1, variable.dtype)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.cast(learning_rate, variable.dtype),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class SynchronizedLossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """Propagate an overflow to every replica, so that all skip the step together.

        Keras checks for an overflow on one replica only, and then sums the gradients of all.
        """
        overflow_flag = tf.where(self.check_finite(grads), 0.0, float("nan"))
        overflow_flag = tf.distribute.get_replica_context().all_reduce("SUM", overflow_flag)
        super().apply([grads[0] + overflow_flag, *grads[1:]], trainable_variables)


def create_optimizer(stage_config: StageConfig, centered_index: int | None = None) -> keras.optimizers.Optimizer:
    """Return the stage's optimizer. `centered_index` selects a trainable kernel whose column means stay constant."""
    weight_decay = stage_config.weight_decay
    if weight_decay is None and stage_config.optimizer == "adamw":
        weight_decay = _ADAMW_WEIGHT_DECAY
    if stage_config.optimizer in ("adam", "adamw"):  # Keras decouples the weight_decay in every optimizer
        optimizer = FusedAdam(weight_decay=weight_decay or None)
    else:
        optimizer = FusedSGD(
            momentum=stage_config.momentum,
            nesterov=stage_config.optimizer == "nesterov",
            weight_decay=weight_decay or None,
        )
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    optimizer.centered_index = centered_index
    return optimizer
