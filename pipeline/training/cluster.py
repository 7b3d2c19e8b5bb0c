"""This process's rank in the cluster that TF_CONFIG describes. It is read without importing TensorFlow."""

import json
import os

from pipeline.common.errors import UserError


def get_worker_rank() -> tuple[int, int]:
    """Return the worker count and this worker's index. The chief has index 0."""
    try:
        tf_config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster = tf_config.get("cluster")
        if not cluster:
            return 1, 0
        tasks = [(kind, index) for kind in ("chief", "worker") for index in range(len(cluster.get(kind, ())))]
        own_task = (tf_config["task"]["type"], int(tf_config["task"]["index"]))
        return len(tasks), tasks.index(own_task)
    except ValueError, KeyError, TypeError, AttributeError:
        raise UserError(
            "Invalid TF_CONFIG: its task is not in its cluster. Expected, with this worker's own index:\n"
            '{"cluster": {"worker": ["host0:port", "host1:port"]}, "task": {"type": "worker", "index": 0}}'
        ) from None
