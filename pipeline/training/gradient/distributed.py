"""Communication between the workers of one job. A single process is a cluster of one, so all share the stage code."""

import functools

import numpy as np
import tensorflow as tf

from pipeline.graph.hardware import list_gpus
from pipeline.training.cluster import get_worker_rank

_MAX_MESSAGE_BYTES = 2**24


class DistributedContext:
    def __init__(self) -> None:
        self.gpu_count = len(list_gpus())
        self.worker_count, self.worker_index = get_worker_rank()
        self.strategy = self._create_strategy()
        self.local_replica_count = self.strategy.num_replicas_in_sync // self.worker_count
        signature = [tf.TensorSpec([None], tf.float64)]
        self._all_reduce = tf.function(self._sum_over_workers, input_signature=signature, autograph=False)

    @property
    def is_chief(self) -> bool:
        return self.worker_index == 0

    def all_reduce_sum(self, values: np.ndarray) -> np.ndarray:
        """Return the sum over the workers, in the shape and dtype of `values`. Every worker must call this."""
        if self.worker_count == 1:
            return values
        total = self._all_reduce(values.astype(np.float64).ravel()).numpy()
        return total.reshape(values.shape).astype(values.dtype)

    def broadcast_values(self, *values: float) -> list[float]:
        """Return the chief's `values` on every worker."""
        return self.all_reduce_sum(np.array(values, np.float64) * self.is_chief).tolist()

    def broadcast_bytes(self, content: bytes) -> bytes:
        """Return the chief's `content` on every worker."""
        length = int(self.broadcast_values(len(content))[0])
        own_content = content if self.is_chief else b""
        words = np.frombuffer(own_content.ljust(length + -length % 4, b"\0"), np.uint32)
        messages = np.array_split(words, length // _MAX_MESSAGE_BYTES + 1)
        padded_content = b"".join(self.all_reduce_sum(message).tobytes() for message in messages)
        return padded_content[:length]

    def _create_strategy(self) -> tf.distribute.Strategy:
        if self.worker_count > 1:
            return tf.distribute.MultiWorkerMirroredStrategy()
        devices = tf.config.list_logical_devices("GPU" if self.gpu_count else "CPU")
        if len(devices) > 1:
            return tf.distribute.MirroredStrategy([device.name for device in devices])
        return tf.distribute.get_strategy()

    def _sum_over_workers(self, values: tf.Tensor) -> tf.Tensor:
        def get_replica_value(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
            is_first_local_replica = context.replica_id_in_sync_group % self.local_replica_count == 0
            return values if is_first_local_replica else tf.zeros_like(values)

        per_replica = self.strategy.experimental_distribute_values_from_function(get_replica_value)
        return self.strategy.reduce("SUM", self.strategy.run(tf.identity, (per_replica,)), axis=None)


@functools.cache
def get_distributed_context() -> DistributedContext:
    """Return the one context of this process, which can join a cluster only once."""
    return DistributedContext()
