"""What benchmarks/run.py times. {data} is the directory of data sets, and {work} holds the runs."""

from typing import NamedTuple


class Case(NamedTuple):
    command: str
    """`stagefit ...`, `python ...` in stagefit's environment, or `torch ...` in the peers'."""
    peer: str = ""
    depends_on: str = ""
    """The case whose run directory and cache this one uses. Other cases start from an empty cache."""


_TABLES = {name: f"{{data}}/{name}.csv" for name in ("coffee_spots", "coffee_105", "solar", "cars50", "food10")}
_TABLES["caltech"] = "{data}/caltech101.csv"
_RECIPE = "--config food101 --set stage1.epochs=10 --set stage2.epochs=10 --set stage3.epochs=4"
_RECIPE += " --set stage1.learning_rate=0.005"
_VIEWS = f"{_RECIPE} --set augment.views=4"
_FLOAT = "--set speed.int8=false"
_SCALE = "--config food101 --set augment.views=1 --set stage1.epochs=3 --set stage2.epochs=2 --set stage3.epochs=1"
_SCALE += " --set stage1.learning_rate=0.005"
_RESNET = "--set model.backbone=resnet34 --set model.pooling=avg --set data.size=224 --set model.taps=[]"
_TEN_CLASSES = "airplanes,Motorbikes,Faces,watch,Leopards,bonsai,car_side,ketch,chandelier,hawksbill"
_IMAGE = "{data}/caltech101/101_ObjectCategories/ant/image_0001.jpg"
_PREDICT_SCRIPT = "import pipeline, sys; pipeline.load(sys.argv[1]).predict(sys.argv[2])"


def _create_training_case(data: str, options: str = "", peer: str = "") -> Case:
    return Case(f"stagefit train {data} --run {{out}} {options}".strip(), peer)


def _create_dependent_case(run: str, command: str) -> Case:
    return Case(command.replace("RUN", f"{{work}}/{run}/out"), depends_on=run)


CASES = {
    "plain_keras-food10": Case(f"python peers/plain_keras.py {_TABLES['food10']}"),
    "recipe-food10": _create_training_case(_TABLES["food10"], _RECIPE, "plain_keras-food10"),
    "recipe_float-food10": _create_training_case(_TABLES["food10"], f"{_RECIPE} {_FLOAT}", "plain_keras-food10"),
    "recipe-10views-food10": _create_training_case(
        _TABLES["food10"], f"{_RECIPE} --set augment.views=10", "plain_keras-food10"
    ),
    "recipe-4views-food10": _create_training_case(_TABLES["food10"], _VIEWS, "plain_keras-food10"),
    "two_workers-4views-food10": Case(f"python workers.py train {_TABLES['food10']} --run {{out}} {_VIEWS}"),
}
for _name, _data in _TABLES.items():
    CASES |= {
        f"timm_probe-{_name}": Case(f"torch peers/timm_probe.py {_data}"),
        f"fast-{_name}": _create_training_case(_data, "--config fast", f"timm_probe-{_name}"),
        f"fast_float-{_name}": _create_training_case(_data, f"--config fast {_FLOAT}", f"timm_probe-{_name}"),
        f"same_backbone-{_name}": _create_training_case(
            _data, f"--config fast {_RESNET}",
            f"timm_probe-{_name}",
        ),
        f"timm_finetune-{_name}": Case(f"torch peers/timm_finetune.py {_data}"),
        f"fastai-{_name}": Case(f"torch peers/fastai_finetune.py {_data}"),
        f"accurate-{_name}": _create_training_case(_data, "--config accurate", f"timm_finetune-{_name}"),
        f"default-{_name}": _create_training_case(_data, peer=f"timm_finetune-{_name}"),
        f"phone-{_name}": _create_training_case(_data, "--config phone"),
    }  # fmt: skip
CASES |= {
    "caltech101": _create_training_case(_TABLES["caltech"], "--config caltech101 --set data.exclude=[]"),
    "caltech256_animals": _create_training_case(
        "{data}/caltech101", f"--config caltech256_animals --set data.classes=[{_TEN_CLASSES}]"
    ),
    "cifar10": _create_training_case("{data}/cifar10.tar.xz", "--config cifar10"),
    "cifar10_residual": _create_training_case("{data}/cifar10.tar.xz", "--config cifar10_residual"),
    "scale-60000": _create_training_case("{data}/cifar10.tar.xz", _SCALE),
    "scale-6000": _create_training_case("{data}/cifar10_tenth.tar.xz", _SCALE),
    "fast-solar_probability": _create_training_case("{data}/solar_probability.csv", "--config fast"),
    "accurate-coffee_severity": _create_training_case(
        "{data}/coffee_severity.csv", "--config accurate --set task=number"
    ),
    "round-coffee_spots": _create_dependent_case("fast-coffee_spots", "python corrections_round.py RUN {out}"),
    "demo": Case("stagefit demo --out {out}"),
    "help": Case("stagefit train --help"),
    "inspect-caltech": Case("stagefit inspect {data}/caltech101 --out {out}"),
    "inspect-6000": Case("stagefit inspect {data}/cifar10_tenth --out {out}"),
    "inspect-60000": Case("stagefit inspect {data}/cifar10 --out {out}"),
    "sanity": Case(f"stagefit sanity {_TABLES['food10']} --config food101"),
    "lr-find": Case(f"stagefit lr-find {_TABLES['food10']} --run {{out}} --config food101"),
    "first_step-other_head": _create_dependent_case(
        "recipe-4views-food10",
        f"python first_step.py {_TABLES['food10']} {{out}} {_VIEWS} --set model.hidden_units=256",
    ),
    "first_step-other_rate": _create_dependent_case(
        "recipe-4views-food10",
        f"python first_step.py {_TABLES['food10']} {{out}} {_VIEWS} --set stage1.learning_rate=0.01",
    ),
    "predict-1": _create_dependent_case("recipe-food10", f"stagefit predict RUN {_IMAGE}"),
    "predict-1-cold": Case(f"stagefit predict {{work}}/recipe-food10/out {_IMAGE}"),
    "predict-1-python": _create_dependent_case("recipe-food10", f"python -c '{_PREDICT_SCRIPT}' RUN {_IMAGE}"),
    "predict-5000": _create_dependent_case("recipe-food10", "stagefit predict RUN {data}/food10 --csv {out}.csv"),
    "evaluate": _create_dependent_case("recipe-food10", "stagefit evaluate RUN"),
    "explain": _create_dependent_case("recipe-food10", f"stagefit explain RUN {_IMAGE} --out {{out}}"),
    "compare": _create_dependent_case(
        "recipe-food10", "stagefit compare RUN {work}/recipe-4views-food10/out --out {out}.html"
    ),
    "report-caltech": _create_dependent_case("default-caltech", "stagefit report RUN"),
    "sweep-4": _create_dependent_case(
        "recipe-4views-food10",
        f"stagefit sweep {_TABLES['food10']} --run {{out}} {_VIEWS} --stage 1 "
        "--vary stage1.optimizer=sgd,nesterov --vary model.hidden_units=128,256",
    ),
}
for _format, _suffix in (("keras", ".keras"), ("savedmodel", ""), ("litert", ""), ("litert --int8", ""), ("onnx", "")):
    CASES[f"export-{_format.replace(' --', '-')}"] = _create_dependent_case(
        "fast-coffee_spots", f"stagefit export RUN --format {_format} --out {{out}}{_suffix}"
    )
