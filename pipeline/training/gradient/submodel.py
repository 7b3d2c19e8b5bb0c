"""The trainable submodel: the layers from a stage's split index to the logits, with optimizer and compiled steps."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from pipeline.config import ResolvedConfig, StageConfig
from pipeline.inference.feature_store import get_row_dtype
from pipeline.models import layer_names
from pipeline.models.hdf5 import Weights
from pipeline.models.keras.objectives import compute_keras_accuracies, create_keras_loss
from pipeline.models.keras.subgraph import (
    Subgraph,
    call_layer,
    get_active_kernel_slices,
    get_index_after,
    get_split_index,
)
from pipeline.runs.state import ComputePolicy
from pipeline.tasks import Task
from pipeline.training.gradient.distributed import DistributedContext
from pipeline.training.gradient.layers import ExplicitPaddingConv2D, FusedBatchNorm, is_kernel_larger_than_input
from pipeline.training.gradient.optimizers import SynchronizedLossScaleOptimizer, create_optimizer

_HIDDEN_KERNEL_PATH = f"{layer_names.HIDDEN}/kernel"


class _BatchMetricsModel(keras.Model):
    compute_sample_scores: Callable[[Any, Any], list[Any]]

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """Return this batch's unsmoothed loss and accuracy. Keras's running means could not be resumed."""
        return ops.stack([ops.mean(scores) for scores in self.compute_sample_scores(y, y_pred)])


class TrainableSubmodel:
    """Its layers are clones of the full model's, so they can differ in device, precision and dropout rate.

    Its input is the extractor's rows, (batch, width). `train_step(rows, targets, sample_weights)` makes one update and
    returns the batch's loss and accuracy.
    """

    def __init__(
        self,
        full_model: keras.Model,
        config: ResolvedConfig,
        stage_index: int,
        policy: ComputePolicy,
        distributed_context: DistributedContext,
        task: Task,
    ) -> None:
        stage_config = config.get_stage(stage_index)
        split_index = get_split_index(full_model, config, stage_index)
        subgraph = Subgraph(full_model, split_index, get_index_after(full_model, layer_names.LOGITS))
        self._distributed = distributed_context
        self._input_shapes = [tensor.shape[1:] for tensor in subgraph.inputs]
        self._seed = (config.seed, stage_index)
        self._kernel_slices_by_layer = {
            layer.name: get_active_kernel_slices(layer) for layer in subgraph.layers if layer.weights
        }

        def call_clone(layer: keras.Layer, layer_inputs: Any) -> Any:
            return call_layer(_clone_layer(layer, stage_config, policy.precision), layer_inputs)

        with distributed_context.strategy.scope():
            inputs = [keras.Input(shape) for shape in self._input_shapes]
            (logits,) = subgraph.run(inputs, call_clone)
            self.model = _BatchMetricsModel(inputs, logits, name="top")
            self._compile_model(config, stage_config, policy.precision, task)
        self._initial_optimizer_state = self.get_optimizer_state()
        input_dtype = tf.uint8 if subgraph.start == 1 else get_row_dtype(self._input_shapes)
        self.input_spec = tf.TensorSpec((None, sum(map(math.prod, self._input_shapes))), input_dtype)
        # XLA cannot compile the exchange of gradients between devices.
        use_xla = policy.xla and distributed_context.strategy.num_replicas_in_sync == 1
        self.train_step = tf.function(self._run_train_step, autograph=False, jit_compile=use_xla)
        self._compiled_forward = tf.function(self._run_forward, [self.input_spec], autograph=False)

    def compute_logits(self, rows: np.ndarray) -> np.ndarray:
        """Return (batch, outputs), in inference mode."""
        return self._compiled_forward(rows).numpy()

    def load_state(self, weights: Weights, optimizer_state: list[np.ndarray], step: int) -> None:
        """Restore the state at `step`. An empty `optimizer_state` resets the optimizer.

        Dropout masks depend only on the seed and the step.
        """
        for name, kernel_slices in self._kernel_slices_by_layer.items():
            kernel, *other_arrays = weights[name]
            self.model.get_layer(name).set_weights([kernel[kernel_slices or ...], *other_arrays])
        optimizer_state = optimizer_state or self._initial_optimizer_state
        for variable, value in zip(self.model.optimizer.variables, optimizer_state, strict=True):
            variable.assign(value)
        dropout_layers = [layer for layer in self.model.layers if isinstance(layer, layers.Dropout)]
        for dropout_index, layer in enumerate(dropout_layers):
            if layer.rate:
                generator_state = layer.seed_generator.state
                seed = np.random.default_rng([*self._seed, dropout_index]).integers(2**31)
                generator_state.assign(np.array([seed, step], generator_state.dtype))

    def get_weights(self, full_weights: Weights) -> Weights:
        """Return these layers' weights in the full model's shapes. `full_weights` fills the kernels' inactive parts."""
        weights = {}
        for name, kernel_slices in self._kernel_slices_by_layer.items():
            arrays = self.model.get_layer(name).get_weights()
            if kernel_slices:
                full_kernel = full_weights[name][0].copy()
                full_kernel[kernel_slices] = arrays[0]
                arrays[0] = full_kernel
            weights[name] = arrays
        return weights

    def get_optimizer_state(self) -> list[np.ndarray]:
        return [np.array(variable.numpy()) for variable in self.model.optimizer.variables]

    def _compile_model(self, config: ResolvedConfig, stage_config: StageConfig, precision: str, task: Task) -> None:
        model = self.model
        unsmoothed_loss = create_keras_loss(task, 0)
        model.compute_sample_scores = lambda targets, logits: [
            unsmoothed_loss.call(targets, logits),
            compute_keras_accuracies(task, logits, targets),
        ]
        paths = [variable.path for variable in model.trainable_variables]
        is_centered = config.model.centre_hidden and _HIDDEN_KERNEL_PATH in paths
        optimizer = create_optimizer(stage_config, paths.index(_HIDDEN_KERNEL_PATH) if is_centered else None)
        loss = create_keras_loss(task, config.loss.label_smoothing)
        model.compile(optimizer, loss, jit_compile=False, auto_scale_loss=False)
        if precision == "float16":
            model.optimizer = SynchronizedLossScaleOptimizer(model.optimizer)
        model.optimizer.build(model.trainable_variables)

    def _run_train_step(self, *batch: tf.Tensor) -> tf.Tensor:
        strategy = self._distributed.strategy
        if strategy.num_replicas_in_sync == 1:
            return self._run_replica_step(*batch)
        replica_count = self._distributed.local_replica_count

        def get_shard(context: Any) -> tuple[tf.Tensor, ...]:
            replica_index = context.replica_id_in_sync_group % replica_count
            return tuple(tensor[replica_index::replica_count] for tensor in batch)

        shards = strategy.experimental_distribute_values_from_function(get_shard)
        return strategy.reduce("MEAN", strategy.run(self._run_replica_step, shards), axis=None)

    def _run_replica_step(self, rows: tf.Tensor, targets: tf.Tensor, sample_weights: tf.Tensor) -> tf.Tensor:
        return self.model.train_step((_unpack_rows(rows, self._input_shapes), targets, sample_weights))

    def _run_forward(self, rows: tf.Tensor) -> tf.Tensor:
        return self.model(_unpack_rows(rows, self._input_shapes), training=False)


def _unpack_rows(rows: tf.Tensor, shapes: list[tuple[int, ...]]) -> list[tf.Tensor]:
    """Return one float32 tensor (batch, *shape) for each of `shapes`."""
    rows = tf.cast(rows, tf.float32)
    parts = tf.split(rows, [math.prod(shape) for shape in shapes], axis=1) if len(shapes) > 1 else [rows]
    return [tf.reshape(part, (-1, *shape)) for part, shape in zip(parts, shapes)]


def _clone_layer(layer: keras.Layer, stage_config: StageConfig, precision: str) -> keras.Layer:
    is_head_layer = layer_names.is_head_layer(layer.name)
    layer_config = layer.get_config()
    # The weights are loaded afterwards, and zeros are the fastest initializer.
    layer_config |= {key: "zeros" for key in layer_config if key.endswith("_initializer")}
    if precision != "float32" and not is_head_layer:
        layer_config["dtype"] = f"mixed_{precision}"
    if get_active_kernel_slices(layer):
        layer_config["kernel_size"] = (1, 1)
    elif is_kernel_larger_than_input(layer):
        return ExplicitPaddingConv2D.from_config(layer_config)
    if layer.name == layer_names.POOL_DROPOUT:
        layer_config["rate"] = stage_config.pool_dropout
    if isinstance(layer, layers.BatchNormalization):
        # In the head it holds the statistics that a solved head was fitted with.
        layer_config["trainable"] = stage_config.batch_norm == "update" and not is_head_layer
        if not is_head_layer:
            return FusedBatchNorm.from_config(layer_config)
    return type(layer).from_config(layer_config)
