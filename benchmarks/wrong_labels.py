"""How many injected wrong labels come first in suspects.csv?

    python benchmarks/wrong_labels.py TABLE [SEEDS] [KEY=VALUE...]

TABLE has the columns path, label and split. Each seed gives 5% of its images, in every split, another label at random,
and trains `fast` on the result.
"""

import random
import sys
import tempfile
from pathlib import Path

import pipeline
from pipeline.data.spreadsheet import format_csv, parse_csv

NOISE_FRACTION = 0.05

table = Path(sys.argv[1]).resolve()
rows = parse_csv(table.read_text("utf-8"))
classes = sorted({row["label"] for row in rows})
for seed in range(int(sys.argv[2]) if len(sys.argv) > 2 else 3):
    generator = random.Random(seed)
    noisy_labels = {
        row["path"]: generator.choice([name for name in classes if name != row["label"]])
        for row in generator.sample(rows, round(NOISE_FRACTION * len(rows)))
    }
    with tempfile.TemporaryDirectory() as directory:
        corrections_path = Path(directory, "wrong.csv")
        corrections_path.write_text(format_csv(("path", "label"), noisy_labels.items()), "utf-8")
        result = pipeline.train(
            table, Path(directory, "run"), "fast", [f"data.corrections={corrections_path}", *sys.argv[3:]]
        )
        is_noisy_by_rank = [
            row["path"] in noisy_labels for row in parse_csv((result.run / "suspects.csv").read_text("utf-8"))
        ]
    top_count = sum(is_noisy_by_rank[: len(noisy_labels)])
    extended_count = sum(is_noisy_by_rank[: 2 * len(noisy_labels)])
    print(
        f"seed {seed}: {top_count} of {len(noisy_labels)} ({top_count / len(noisy_labels):.1%}) "
        f"are among as many first suspects, and {extended_count} among twice as many. "
        f"Choices: {result.metrics['choices']}",
        flush=True,
    )
