"""Start a run and exit as its first step ends, so that the process's time is the wait before training.

python benchmarks/first_step.py DATA RUN [--config NAME] [--set KEY=VALUE]...
"""

import argparse
import os

import pipeline
from pipeline.common.environment import apply_default_environment

apply_default_environment()  # before Keras loads TensorFlow

import keras  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("run")
parser.add_argument("--config")
parser.add_argument("--set", action="append")
args = parser.parse_args()

exit_callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: os._exit(0))
pipeline.train(args.data, args.run, args.config, args.set, callbacks=[exit_callback])
raise SystemExit("The run took no step.")
