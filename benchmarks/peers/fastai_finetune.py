"""fastai's fine_tune with its documented defaults: what most people would pick instead."""

import json
import time

import pandas as pd
import split
from fastai.vision.all import (
    CategoryBlock,
    ColReader,
    ColSplitter,
    DataBlock,
    ImageBlock,
    Resize,
    accuracy,
    set_seed,
    vision_learner,
)

parser = split.create_parser(__doc__)
parser.add_argument("--model", default="resnet34.tv_in1k")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--epochs", type=int, default=1, help="after the one frozen epoch")
args = parser.parse_args()

start_time = time.perf_counter()
set_seed(0)
table = pd.read_csv(args.csv)
table["is_valid"] = table.split == "val"
loaders = DataBlock(
    blocks=(ImageBlock, CategoryBlock),
    get_x=ColReader("path", pref=f"{args.csv.parent}/"),
    get_y=ColReader("label"),
    splitter=ColSplitter(),
    item_tfms=Resize(args.size, method="squish"),
).dataloaders(table[table.split != "test"].reset_index(drop=True), bs=32)
learner = vision_learner(loaders, args.model, metrics=accuracy)
with learner.no_bar():
    learner.fine_tune(args.epochs)
    _, score = learner.validate(dl=loaders.test_dl(table[table.split == "test"], with_labels=True))
print(json.dumps({"seconds": time.perf_counter() - start_time, "test_accuracy": float(score)}))
