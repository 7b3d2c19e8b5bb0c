"""Mean accuracy per class from 15 labelled images a class, on all of a table's test images.

    python benchmarks/few_images.py TABLE WORK SEED [fast] [default] [probe]

`probe` is scikit-learn's logistic regression on the default's frozen backbone, with its penalty cross-validated.
"""

import csv
import random
import sys
from collections import defaultdict
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV

import pipeline

IMAGES_PER_CLASS = 15

table = Path(sys.argv[1]).resolve()
work_directory = Path(sys.argv[2])
seed = int(sys.argv[3])
test_pairs = []
pairs_by_label = defaultdict(list)
with table.open() as file:
    for row in csv.DictReader(file):
        destination = test_pairs if row["split"] == "test" else pairs_by_label[row["label"]]
        destination.append((table.parent / row["path"], row["label"]))
train_pairs = [
    pair for _, pairs in sorted(pairs_by_label.items()) for pair in random.Random(seed).sample(pairs, IMAGES_PER_CLASS)
]
rows = [(*pair, "train") for pair in train_pairs] + [(*pair, "test") for pair in test_pairs]
for name in sys.argv[4:] or ("fast", "default", "probe"):
    if name == "probe":
        frozen_model = pipeline.load(work_directory / f"{table.stem}-{seed}-default/stage1.hdf5")
        (x, y), (test_x, test_y) = (
            (frozen_model.embed(paths), labels) for paths, labels in (zip(*train_pairs), zip(*test_pairs))
        )
        search = GridSearchCV(LogisticRegression(max_iter=500), {"C": [0.001, 0.01, 0.1, 1]}, scoring="neg_log_loss")
        score = balanced_accuracy_score(test_y, search.fit(x / x.std(), y).predict(test_x / x.std()))
        detail = ""
    else:
        metrics = pipeline.train(rows, work_directory / f"{table.stem}-{seed}-{name}", name).metrics
        score = metrics["test_mean_class_accuracy"]
        detail = f"stage {metrics['best_stage']}, epoch {metrics['best_epoch']}"
    print(f"{table.stem}, seed {seed}, {name}: {score:.1%} {detail}", flush=True)
