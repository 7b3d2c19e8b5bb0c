import pytest
from tiny import ROOT

from pipeline import UserError
from pipeline.config import Config, ResolvedConfig
from pipeline.config.loading import PRESET_DIRECTORY, format_config_yaml, parse_overrides, read_config_file
from pipeline.runs.plan import build_checked_config

CANONICAL_YAML = "seed: 3\nstage1:\n  learning_rate: 0.001\n  optimizer: adam\ndata:\n  exclude: [café]\n"


@pytest.mark.parametrize("file", sorted(PRESET_DIRECTORY.glob("*.yaml")), ids=lambda file: file.stem)
def test_every_config_is_valid_and_round_trips_through_yaml(file, tmp_path):
    config = build_checked_config(read_config_file(file.stem))
    (tmp_path / "saved.yaml").write_text(format_config_yaml(config))
    assert build_checked_config(read_config_file(tmp_path / "saved.yaml")) == config


def test_food101_is_the_published_recipe_whatever_the_defaults_are():
    data_defaults = {"task": "auto", "data.bit_depth": "auto", "data.training_copies": "leave_out"}
    data_defaults["data.infer_groups"] = True
    config = build_checked_config(read_config_file("food101"))
    assert config == Config().replace_settings(read_config_file("food101") | data_defaults)
    assert [(stage.train_from, stage.epochs, stage.learning_rate) for stage in map(config.get_stage, (1, 2, 3))] == [
        ("head", 50, 0.05), (249, 100, 0.018), (290, 30, 0.005),
    ]  # fmt: skip


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        CANONICAL_YAML.encode("utf-16"),
        CANONICAL_YAML.replace("0.001", "1e-3").replace("adam", "Adam  ").replace("seed", "Seed").encode(),
        b"# mine\n\nseed: 3\nstage1.learning_rate: '1E-3'\nstage1.optimizer: adam\ndata.exclude: caf\xc3\xa9",
    ],
)
def test_encoding_case_and_notation_do_not_change_the_config(content, tmp_path):
    (tmp_path / "clean.yaml").write_text(CANONICAL_YAML, "utf-8")
    (tmp_path / "other.yaml").write_bytes(content)
    assert build_checked_config(read_config_file(tmp_path / "other.yaml")) == build_checked_config(
        read_config_file(tmp_path / "clean.yaml")
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"stage1:\n\tepochs: 3", "line 2.*not tabs"),
        (b"seed: 1\nseed: 2", "given twice"),
        (CANONICAL_YAML.encode("cp1252"), "not UTF-8"),
        (b"stage1: {learnig_rate: 1}", "Did you mean 'stage1.learning_rate'"),
        (b"stage1:\n  learning_rate: 0,001", "stage1.learning_rate is '0,001'"),
        (b"batch_size: 0", "batch_size is '0'"),
        (b"data: {size: 32}", "data.size=75"),
        (b"model: {backbone: resnet_34}", "Did you mean 'resnet34'"),
    ],
)
def test_invalid_config_error_names_the_cause(content, message, tmp_path):
    (tmp_path / "invalid.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        build_checked_config(read_config_file(tmp_path / "invalid.yaml"))


def test_overrides_take_precedence_and_class_names_stay_strings():
    config = build_checked_config(parse_overrides("food101", ["stage1.epochs=3", "data.exclude=[no, 007]"]))
    assert (config.stage1.epochs, config.stage2.epochs, config.data.exclude) == (3, 100, ("no", "007"))


def test_resolve_applies_choices_and_compares_by_value():
    config = Config().replace_settings({"data.size": "auto"})
    resolved = config.resolve({"data.size": 112})
    assert type(resolved.replace_settings({"seed": 1})) is ResolvedConfig
    assert resolved == config.replace_settings({"data.size": 112})
    assert resolved != config


@pytest.mark.parametrize(("optimizer", "method"), [("adam", "gradient"), ("LBFGS", "ridge")])
def test_stage_method_follows_the_optimizer(optimizer, method):
    assert Config().replace_settings({"stage1.optimizer": optimizer}).stage1.method == method


def test_every_setting_is_documented():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [key for key in Config().flatten() if f"`{key.rpartition('.')[2]}`" not in text] == []
