import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from pipeline.config import DataConfig
from pipeline.data.duplicates import find_connected_components
from pipeline.data.manifest import SPLIT_NAMES, Sample
from pipeline.data.scan import compute_digest
from pipeline.data.splits import assign_splits, split_by_count

sizes = st.lists(st.integers(1, 60), min_size=2, max_size=6)
seeds = st.integers(0, 1000)
fractions = st.sampled_from([0.1, 0.15, 0.2, 0.3])


def create_samples(counts, groups=0):
    return [
        Sample(
            f"{class_index}/{index:03}.jpg",
            f"c{class_index}",
            "",
            f"g{index % groups}" if groups else "",
            compute_digest(f"{class_index} {index}".encode()),
        )
        for class_index, count in enumerate(counts)
        for index in range(count)
    ]


def split_samples(samples, seed=0, previous_splits=None, **settings):
    components = find_connected_components(
        len(samples), [], (sample.digest for sample in samples), (sample.group for sample in samples)
    )
    prior_splits = [(previous_splits or {}).get(sample.digest, "") for sample in samples]
    return assign_splits(
        samples, [sample.label for sample in samples], components, DataConfig(**settings), seed, prior_splits
    )


@given(sizes, seeds, fractions, fractions)
def test_splits_are_disjoint_complete_and_stratified(counts, seed, val, test):
    samples = create_samples(counts)
    result = split_samples(samples, seed, val_fraction=val, test_fraction=test)
    assert [sample._replace(split="") for sample in result] == samples
    assert {sample.split for sample in result} <= set(SPLIT_NAMES)
    split_counts = Counter((sample.label, sample.split) for sample in result)
    for class_index, count in enumerate(counts):
        assert split_counts[f"c{class_index}", "train"] >= 1
        assert abs(split_counts[f"c{class_index}", "val"] - val * count) <= 1
        assert abs(split_counts[f"c{class_index}", "test"] - test * count) <= 1


@given(sizes, seeds, st.integers(0, 12))
def test_the_listing_order_does_not_matter(counts, seed, groups):
    samples = create_samples(counts, groups)
    assert sorted(split_samples(random.Random(seed).sample(samples, len(samples)), seed)) == sorted(
        split_samples(samples, seed)
    )


@given(sizes, seeds, st.integers(1, 20))
def test_a_group_stays_in_one_split(counts, seed, groups):
    result = split_samples(create_samples(counts, groups), seed)
    assert len({(sample.group, sample.split) for sample in result}) == len({sample.group for sample in result})


@given(sizes, seeds)
def test_old_images_keep_their_split_when_images_are_added(counts, seed):
    previous_splits = {sample.digest: sample.split for sample in split_samples(create_samples(counts), seed)}
    extended_samples = split_samples(create_samples([count + 9 for count in counts] + [20]), seed + 1, previous_splits)
    assert previous_splits.items() <= {sample.digest: sample.split for sample in extended_samples}.items()


def test_the_seed_matters_and_groups_are_stratified():
    assert split_samples(create_samples([30, 30]), 0) != split_samples(create_samples([30, 30]), 1)
    split_counts = Counter(
        (sample.label, sample.split) for sample in split_samples(create_samples([100, 200], groups=20))
    )
    assert (split_counts["c0", "test"], split_counts["c1", "val"]) == (15, 30)


def test_split_by_count_orders_by_file_name():
    result = split_by_count(create_samples([6, 5]), train_count=3, val_count=1)
    assert [sample.split for sample in result[:6]] == ["train"] * 3 + ["val", "test", "test"]
