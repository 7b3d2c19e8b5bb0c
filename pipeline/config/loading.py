"""Reading settings from YAML files and overrides, and merging them over the defaults."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, get_args, get_origin

import yaml
from pydantic import ValidationError

from pipeline.common.errors import Argument, UserError, suggest_closest
from pipeline.config import Config, nest_settings

ConfigOverrides = dict[str, Any]
"""Values by dotted key."""
OverrideArguments = Mapping[str, Any] | Iterable[str]

_KEYS = list(Config().flatten())
_SECTIONS = {key.partition(".")[0] for key in _KEYS if "." in key}
_MAX_VALUE_COUNT = 100_000
_MAX_DEPTH = 20
_MAX_FILE_BYTES = 2**20
_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# A wheel has the presets inside the package, and a checkout has them beside it.
PRESET_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)


class _YamlLimitError(yaml.MarkedYAMLError):
    """The document exceeds `_MAX_DEPTH` or `_MAX_VALUE_COUNT`."""


class _ConfigLoader(yaml.SafeLoader):
    """Leaves scalars as strings for pydantic to parse, so `1e-3` is a float and `no` or `007` can name a class."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._value_count = 0
        self._expanded_sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Compose a node, counting values as if every alias were expanded."""
        previous_count = self._value_count
        is_alias = self.check_event(yaml.AliasEvent)
        if self._depth >= _MAX_DEPTH:
            raise _YamlLimitError(problem=f"nests values over {_MAX_DEPTH} deep")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        # A recursive alias has no recorded size yet, so it counts as the maximum.
        self._value_count += self._expanded_sizes.get(node, _MAX_VALUE_COUNT) if is_alias else 1
        self._expanded_sizes.setdefault(node, self._value_count - previous_count)
        if self._value_count > _MAX_VALUE_COUNT:
            raise _YamlLimitError(problem=f"has over {_MAX_VALUE_COUNT:,} values once aliases are expanded")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        seen_keys = set()
        for key, _ in node.value:
            is_merged = key.start_mark.index < node.start_mark.index
            if is_merged or not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


_ConfigLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), [*"~nN", ""])
_ConfigLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


class _TextLoader(_ConfigLoader):
    """Leaves `NULL` as a string too."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


def parse_yaml(text: str | bytes, source: str, loader: type[_ConfigLoader] = _ConfigLoader) -> Any:
    """Return the document in `text`, with scalars as strings or None. Errors name `source`."""
    try:
        return yaml.load(text, loader)
    except _YamlLimitError as error:
        raise UserError(
            f"{source:.200} {error.problem}, which no config needs. Write its values out plainly."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tab_hint = " Use spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise UserError(f"{source}{line} is not valid YAML: {error.problem}.{tab_hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not UTF-8 text. Save it with the UTF-8 encoding.") from None


def flatten_settings(values: Any, source: str, prefix: str = "") -> ConfigOverrides:
    """Return the nested `values` by dotted key. An unknown key raises an error that names `source`."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise UserError(f"{source}: {prefix[:-1] or 'the file'} must hold `key: value` lines, but is {values!r:.60}.")
    settings: ConfigOverrides = {}
    for name, value in values.items():
        key = prefix + str(name).strip().lower()
        if key in _SECTIONS:
            settings |= flatten_settings(value, source, f"{key}.")
        elif key in _KEYS:
            settings[key] = value
        else:
            raise UserError(f"{source}: there is no setting {key!r}. {_suggest_key(key)}")
    return settings


def _suggest_key(key: str) -> str:
    for known_key in _KEYS:
        if known_key.endswith(f".{key}"):
            return f"Did you mean {known_key!r}?"
    return suggest_closest(key, [*_KEYS, *_SECTIONS])


def read_config_file(config: str | Path) -> ConfigOverrides:
    """Return the settings of a YAML file, or of the preset with that name."""
    presets = {path.stem: path for path in sorted(PRESET_DIRECTORY.glob("*.yaml"))}
    path = Path(config) if Path(config).is_file() else presets.get(str(config).removesuffix(".yaml").lower())
    if path is None:
        suggestion = suggest_closest(str(config), presets)
        raise UserError(t"{Argument('config', config)} is neither a file nor a built-in config. {suggestion}")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"{path} is over 1 MB, so it cannot be a config. Give a YAML file.")
    return flatten_settings(parse_yaml(path.read_bytes(), str(path)), str(path))


def parse_overrides(config: str | Path | None, overrides: OverrideArguments | None) -> ConfigOverrides:
    """Return the settings of the file or preset `config`, updated by `overrides`: a mapping or KEY=VALUE strings."""
    settings = read_config_file(config) if config else {}
    if overrides is None:
        return settings
    if isinstance(overrides, Mapping):
        return settings | flatten_settings(overrides, "overrides")
    assignments = [overrides] if isinstance(overrides, str) else overrides
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise UserError(f"Invalid override {assignment!r}: expected KEY=VALUE, as in stage1.epochs=10.")
        value = _parse_override_value(key.strip().lower(), text)
        settings |= flatten_settings({key: value}, "overrides")
    return settings


def _parse_override_value(key: str, text: str) -> Any:
    """Parse `text` as YAML, unless the setting `key` takes text. There, only `null` and no text mean no value."""
    if key == "notes":
        return text
    source = f"override {key}={text}"
    types = _get_setting_types(key) if key in _KEYS else set()
    if str not in types or text in ("", "null"):
        return parse_yaml(text, source)
    delimiters = text.strip()[:1] + text.strip()[-1:]
    is_collection = dict in types or (tuple in types and delimiters.startswith("["))
    return parse_yaml(text, source, _TextLoader) if is_collection or delimiters in ('""', "''") else text


def _get_setting_types(key: str) -> set[Any]:
    """Return the types in the annotation of the setting `key`, including those of containers and their items."""
    annotation: Any = Config
    for name in key.split("."):
        annotation = annotation.model_fields[name].annotation
    types = set()
    pending = [annotation]
    while pending:
        annotation = pending.pop()
        annotation = getattr(annotation, "__value__", annotation)  # of a type alias
        if isinstance(origin := get_origin(annotation) or annotation, type):
            types.add(origin)
        pending += get_args(annotation)
    return types


def build_config(*overrides: ConfigOverrides) -> Config:
    """Return the validated config of the defaults, updated by each of `overrides` in order."""
    settings = read_config_file(PRESET_DIRECTORY / "default.yaml")
    for update in overrides:
        settings |= update
    try:
        return Config.model_validate(nest_settings(settings))
    except ValidationError as error:
        raise UserError(_format_validation_error(error)) from None


def _format_validation_error(error: ValidationError) -> str:
    reasons_by_subject: dict[str, list[str]] = {}
    for detail in error.errors():
        location = [str(part) for part in detail["loc"]]
        key = ".".join(location[:2]) if location[0] in _SECTIONS else location[0]
        subject = f"{key}:" if key in _SECTIONS else f"{key} is {detail['input']!r:.60}, but"
        reason = detail["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable")[0]
        reasons_by_subject.setdefault(subject, []).append(reason.replace("valid tuple", "list"))
    return "\n".join(f"{subject} {' or '.join(reasons)}." for subject, reasons in reasons_by_subject.items())


def format_config_yaml(config: Config) -> str:
    """Return every setting as YAML that `read_config_file` reads back."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
