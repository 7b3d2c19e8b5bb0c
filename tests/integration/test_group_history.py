"""Groups and the record of seen images, when a run starts from another run's weights."""

import shutil

import grouped
import pytest
import tiny

from pipeline.runs.directory import RunDirectory
from pipeline.runs.plan import create_plan
from pipeline.runs.request import create_request

SETTINGS = tiny.TINY_SETTINGS | {"stage1.epochs": 1, "stage2.epochs": 0, "stage3.epochs": 0}


def plan_setup(data, run, overrides, **options):
    return create_plan(create_request(data, run, None, overrides, None, **options), RunDirectory(run)).start.run


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """Return a directory with 16 bursts in `all`, a run on half of each burst in `old`, and each path's burst."""
    root = tmp_path_factory.mktemp("bursts")
    group_by_path = grouped.write_groups(root / "all", "{label}/{token}.png", group_size=12)
    for index, path in enumerate(group_by_path):
        target = root / ("new" if index % 2 else "old") / path
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / "all" / path, target)
    tiny.train_run(root / "old", root / "run", base=SETTINGS)
    return root, group_by_path


def read_samples(run):
    return RunDirectory(run).read_checkpoint(with_weights=False).samples


@pytest.mark.parametrize("data_name", ["all", "new"])
def test_new_images_join_the_earlier_groups(data_name, earlier, tmp_path):
    root, group_by_path = earlier
    setup = plan_setup(root / data_name, tmp_path / "next", {"seed": 9}, from_run=root / "run")
    assert {sample.split for sample in setup.samples} == {"train", "val", "test"}
    assert grouped.count_divided_groups(read_samples(root / "run") + setup.samples, group_by_path) == 0


def test_model_weights_setting_keeps_the_splits(earlier, tmp_path):
    root, _ = earlier
    overrides = SETTINGS | {"seed": 9}
    assert plan_setup(root / "old", tmp_path / "next", overrides).samples != read_samples(root / "run")
    overrides["model.weights"] = str(root / "run/best.hdf5")
    assert plan_setup(root / "old", tmp_path / "next", overrides).samples == read_samples(root / "run")


def test_a_declared_group_keeps_its_split_after_its_images_are_deleted(tmp_path):
    template = "{label}/G{group}_{token}.png"
    group_by_path = grouped.write_groups(tmp_path / "old", template, grouped.generate_unrelated_images)
    tiny.train_run(tmp_path / "old", tmp_path / "run", {"data.group_pattern": r"G(\d+)"}, base=SETTINGS)
    shutil.rmtree(tmp_path / "old")
    group_by_path |= grouped.write_groups(tmp_path / "new", template, grouped.generate_unrelated_images, seed=1)
    setup = plan_setup(tmp_path / "new", tmp_path / "next", {}, from_run=tmp_path / "run")
    assert grouped.count_divided_groups(read_samples(tmp_path / "run") + setup.samples, group_by_path) == 0
