"""Every option of every command, typed as a user would. test_cli.py runs whole processes."""

import re
import shutil
from pathlib import Path

import pytest
import tiny
import typer.main
import yaml
from typer.testing import CliRunner

from pipeline import UserError
from pipeline.cli import stage1_app, stage2_app, training
from pipeline.cli.app import app
from pipeline.cli.process import format_hint
from pipeline.config import nest_settings
from pipeline.config.loading import parse_overrides

SCRIPT_APPS = {"stage1": stage1_app, "stage2": stage2_app}
DEMO_COMMAND = "demo --out output"
SHORT_FINDER = "--set finder.steps=10 --set finder.head_steps=10 --set finder.end=0.01"
# A command line, a pattern in its output, and a file that it writes. `run` is a finished run, and `tiny` its settings.
VALID_COMMANDS = [
    ("train data --run new --config tiny --set stage1.epochs=1 --stage 1", "epoch 1/1(?!.*Stage 2)", "new/report.html"),
    ("train --run new --from run --redo 3", "stage 1 and 2.*Stage 3", "new/stage3.hdf5"),
    ("train --run new --resume run/last.hdf5", "Nothing is left", "new/best.hdf5"),
    (
        f"train data --run new --weights run/best.hdf5 --lr-find {SHORT_FINDER}",
        "stage1.learning_rate=",
        "new/config.yaml",
    ),
    (
        "stage1 data --run new --config tiny --set stage1.train_from=all --weights run/best.hdf5 --sanity",
        "Verdict: passed",
        "",
    ),
    (
        f"stage1 --run new --from run --redo 1 --lr-find {SHORT_FINDER}",
        "--redo 1 --set stage1",
        "new/plots/lr_find_stage1.png",
    ),
    ("stage1 --run new --resume run/last.hdf5", "Nothing is left", "new/best.hdf5"),
    ("stage2 data --run new --config tiny --weights run/best.hdf5 --stage 3", "Stage 3", "new/stage0.hdf5"),
    (
        f"stage2 --run new --from run --redo 2 --lr-find {SHORT_FINDER}",
        "stage2.learning_rate=",
        "new/plots/lr_find_stage2.png",
    ),
    ("stage2 --run new --resume run/last.hdf5", "Nothing is left", "new/best.hdf5"),
    (f"lr-find --run new --from run --redo 3 --stage 3 {SHORT_FINDER}", "stage3.min_learning_rate=", "new/config.yaml"),
    ("evaluate run data --config tiny --set data.exclude=cat --split all --json", '"images": 28', ""),
    ("predict run data/ant/0_1.png --top 2 --json --csv out.csv", r'"top": \[{[^{]*{[^{]*\]', "out.csv"),
    ("predict run data/ant --sort sorted --link --set predict.flip=true", "sorted", "sorted"),
    ("inspect data --config tiny --set data.exclude=cat --json --out seen", '"images": 28', "seen/classes.png"),
    ("report run", "report.html", "run/report.html"),
    ("review run --limit 3 --out page.html", "page.html", "page.html"),
    ("explain run data/ant/0_1.png --out why", "why", "why"),
    ("export run --format litert --int8 --out m.tflite --images data --check 5", "images from data", "m.tflite.json"),
    ("export run --format keras --out m.keras --check 1 --with-provenance --familiar", "recognises each", "m.keras"),
    ("sweep data --run new --config tiny --set stage1.epochs=1 --stage 1 --vary model.l2=0,1", "Run 2 of 2", "new"),
    ("compare run run --sort val_loss --out both.html", "val_loss", "both.html"),
    ("cache --clear", "Freed", ""),
]
INVALID_COMMANDS = [
    ("lr-find data --run new --config tiny --weights missing.hdf5", "missing.hdf5 does not exist"),
    ("sanity data --config tiny --set model.hidden_units=9 --weights run/best.hdf5", "does not fit this model"),
    ("stage1 data --run new --sanity --lr-find", "not both"),
    ("export run --format onnx --full-int8 --out m.onnx", "--full-int8 requires --format litert"),
    ("predict run data --link", "--link applies only to sorting. Add --sort DIR."),
    ("predict run data --sort data", "such as --sort data/sorted"),
    ("predict run data --csv run/split.csv", "does not hold predictions. Give --csv another path."),
    ("sweep data --run new --vary seed", "--vary expects KEY=A,B, but received 'seed'"),
    ("predict run data --watch --journal run/split.csv", "is not a journal"),
    (
        "serve run --host 127.0.0.1 --port 0 --api-key short --allow-host a --max-megabytes 1 --max-megapixels 1 "
        "--set predict.flip=true",
        "Invalid API key",
    ),
    ("label missing --run new --port 0 --config tiny --set seed=1 --unlabelled --browser", "missing does not exist"),
    ("download unknown here", "food101"),
]


def invoke_command(command_line):
    """Return the exit status and the output, with an error rendered as the process would render it."""
    command_name, *arguments = command_line.split()
    if command_name in SCRIPT_APPS:
        result = CliRunner().invoke(SCRIPT_APPS[command_name], arguments)
    else:
        result = CliRunner().invoke(app, [command_name, *arguments])
    if isinstance(result.exception, UserError):
        return 2, result.output + result.exception.format_message(format_hint)
    if not isinstance(result.exception, SystemExit | None):
        raise result.exception
    return result.exit_code, result.output


@pytest.fixture
def _enter_workspace(data_directory, run_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data_directory, "data")
    Path("tiny").write_text(yaml.safe_dump(nest_settings(tiny.TINY_SETTINGS)))


@pytest.mark.usefixtures("_enter_workspace")
@pytest.mark.parametrize(
    ("command_line", "expected_pattern", "expected_path"),
    VALID_COMMANDS,
    ids=[command_line.split(" --set")[0] for command_line, *_ in VALID_COMMANDS],
)
def test_valid_command_succeeds(command_line, expected_pattern, expected_path, tmp_path, monkeypatch):
    if command_line.startswith("cache"):
        monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path / "cache"))
    exit_status, output = invoke_command(command_line)
    assert exit_status == 0, output
    assert re.search(expected_pattern, output, re.DOTALL)
    assert not expected_path or Path(expected_path).exists()


@pytest.mark.usefixtures("_enter_workspace")
@pytest.mark.parametrize(("command_line", "expected_message"), INVALID_COMMANDS)
def test_invalid_command_is_refused(command_line, expected_message):
    exit_status, output = invoke_command(command_line)
    assert exit_status == 2, output
    assert expected_message in output


def test_demo_trains_three_stages_on_the_digits(tmp_path, monkeypatch):
    """A tiny network replaces the demo's InceptionV3, which takes minutes."""
    demo_overrides = parse_overrides(training.DEMO_CONFIG, None)
    tiny_overrides = tiny.TINY_SETTINGS | {"batch_size": 64, "augment.views": 1, "model.hidden_units": 32}
    monkeypatch.chdir(tmp_path)
    Path("tiny.yaml").write_text(yaml.safe_dump(nest_settings(demo_overrides | tiny_overrides)))
    monkeypatch.setattr(training, "DEMO_CONFIG", "tiny.yaml")
    exit_status, output = invoke_command(DEMO_COMMAND)
    assert exit_status == 0, output
    assert f"wrote {len(list(Path('output/digits').glob('*/*.png'))):,} digits" in output
    assert {row["stage"] for row in tiny.read_log(Path("output/run"))} == {"1", "2", "3"}
    assert Path("output/run/report.html").exists()


def test_every_option_is_tested():
    commands = typer.main.get_command(app).commands
    commands |= {name: typer.main.get_command(script_app) for name, script_app in SCRIPT_APPS.items()}
    command_lines = [DEMO_COMMAND.split(), *(case[0].split() for case in [*VALID_COMMANDS, *INVALID_COMMANDS])]
    for name, command in commands.items():
        tested_words = {word for words in command_lines if words[0] == name for word in words}
        options = {parameter.opts[0] for parameter in command.params if parameter.opts[0].startswith("--")}
        assert {name, *options} <= tested_words
