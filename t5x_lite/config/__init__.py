"""Recipes, overrides and validation. Nothing here imports JAX."""

import ast
import difflib
import math
import re
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from t5x_lite.config.keys import KEYS, TASK_DEFAULTS
from t5x_lite.errors import UserError

Config: TypeAlias = ConfigDict
_RUN_LENGTHS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def defaults(task: str = "translation") -> Config:
    """The locked config that a recipe for `task` starts from."""
    config = ConfigDict()
    values = {name: key.default for name, key in KEYS.items()}
    for name, value in (values | TASK_DEFAULTS.get(task, {}) | {"task": task}).items():
        _add(config, name, placeholder(value) if isinstance(value, type) else value)
    return config.lock()


def _add(config: Config, name: str, value: Any) -> None:
    *groups, leaf = name.split(".")
    for group in groups:
        if group not in config:
            config[group] = ConfigDict()
        config = config[group]
    config[leaf] = value


def flatten(config: Config | Mapping[str, Any]) -> dict[str, Any]:
    """The config as `{"train.steps": 10, ...}`."""
    flat = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update({f"{name}.{key}": inner for key, inner in flatten(value).items()})
        else:
            flat[name] = value
    return flat


def from_dict(saved: Mapping[str, Any]) -> Config:
    """Rebuilds a saved config. Keys that it lacks take their defaults."""
    config = defaults(saved["task"]).unlock()
    for name, value in flatten(saved).items():
        _add(config, name, value)
    return config.lock()


def recipes() -> dict[str, Path]:
    """The bundled recipes: package data in a wheel, `configs/` in a checkout."""
    package = Path(__file__).parent.parent
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def _read_recipe(recipe: str) -> Config:
    file, _, argument = recipe.partition(":") if not Path(recipe).is_file() else (recipe, "", "")
    path = Path(file) if Path(file).is_file() else recipes().get(file)
    if path is None:
        raise UserError(f"No recipe {file!r}. Give a Python file or one of: {', '.join(recipes())}")
    try:
        make = runpy.run_path(str(path))["get_config"]
        config = make(argument) if argument else make()
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"The recipe {path} failed: {type(error).__name__}: {error}") from None
    if not isinstance(config, ConfigDict) or set(KEYS) - set(flatten(config)):
        raise UserError(f"{path}: get_config() must build on t5x_lite.config.defaults(TASK).")
    if config.name == KEYS["name"].default:
        config.name = "_".join(filter(None, [path.stem, argument]))
    return config.lock()


def _parse(name: str, value: Any, kind: type) -> Any:
    text = str(value)
    if kind is str:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else text
    if text.lower() in ("none", "") and (name not in KEYS or KEYS[name].default is kind):
        return None
    if kind not in (bool, int, float):  # A recipe's own key may hold anything.
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            return value
    try:
        if kind is bool:
            return _TRUTH[text.lower()]
        if kind is int and not float(text).is_integer():
            raise ValueError(text)
        return kind(float(text))
    except (KeyError, ValueError, TypeError):
        wanted = {bool: "true or false", int: "a whole number"}.get(kind, "a number")
        raise UserError(f"{name} takes {wanted}, not {text!r}.") from None


def as_mapping(changes: Iterable[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(changes, Mapping):
        return flatten(changes)
    flags = [flag.removeprefix("--config.").partition("=") for flag in changes]
    return {name: value if equals else True for name, equals, value in flags}


def override(config: Config, changes: Iterable[str] | Mapping[str, Any]) -> Config:
    """A copy with `--config.KEY=VALUE` flags, or a `{KEY: value}` mapping, applied."""
    config = from_dict(config.to_dict())
    changes = as_mapping(changes)
    known = flatten(config)
    for name, value in changes.items():
        if name not in known:
            same_leaf = [key for key in known if key.endswith("." + name.split(".")[-1])]
            near = difflib.get_close_matches(name, known, 1, 0.8) or same_leaf
            near = near or difflib.get_close_matches(name, known, 1, 0)
            raise UserError(f"Unknown config key {name!r}. Did you mean {near[0]!r}?")
        group, _, leaf = name.rpartition(".")
        section = config[group] if group else config
        kind = section.get_type(leaf)
        if value is True and kind is not bool:
            raise UserError(f"{name} needs a value: --config.{name}=VALUE")
        try:
            section[leaf] = None if value is None else _parse(name, value, kind)
        except TypeError:
            raise UserError(f"{name} takes a {kind.__name__}, not {value!r}.") from None
        if name in _RUN_LENGTHS and config[name] and _RUN_LENGTHS[name] not in changes:
            section[_RUN_LENGTHS[name].removeprefix("train.")] = None
    validate(config)
    return config


def load(recipe: str | Path | Config, overrides: Iterable[str] | Mapping[str, Any] = ()) -> Config:
    """A validated config from a recipe's name, `NAME:ARGUMENT`, its file, or another config."""
    config = recipe if isinstance(recipe, ConfigDict) else _read_recipe(str(recipe))
    return override(config, overrides)


get_config = load


def validate(config: Config) -> None:
    """Refuses what is wrong whatever the data and devices."""
    for name, key in KEYS.items():
        value = config[name]
        if value is None:
            if not isinstance(key.default, type):
                raise UserError(f"{name} needs a value.")
        elif key.choices and value not in key.choices:
            raise UserError(
                f"{name} is {value!r}; choose from {', '.join(map(repr, key.choices))}."
            )
        elif key.low is not None and not key.low <= value < (key.below or math.inf):
            limit = f" and below {key.below}" if key.below else " and finite"
            raise UserError(f"{name} is {value}; it must be at least {key.low}{limit}.")
    if config.task not in TASK_DEFAULTS and ":" not in config.task:
        raise UserError(
            f"Unknown task {config.task!r}. Use {', '.join(TASK_DEFAULTS)} or module:object."
        )
    if config.train.steps and config.train.epochs:
        raise UserError("Both train.steps and train.epochs are set. Set one to None.")
    try:
        "text".encode(config.data.encoding)
    except (LookupError, ValueError):
        raise UserError(
            f"data.encoding is {config.data.encoding!r}. Try utf-8, cp1252 or utf-16-le."
        ) from None
    sizes = list(config.mesh.values())
    if 0 in sizes or sizes.count(-1) > 1:
        raise UserError(f"The mesh is {config.mesh.to_dict()}: no axis may be 0, and only one -1.")
    if not re.fullmatch(r"latest|best|\d+|avg:[1-9]\d*", config.eval.checkpoint):
        raise UserError(
            f"The checkpoint is {config.eval.checkpoint!r}; use latest, best, a step or avg:K."
        )


def differences(saved: Config, new: Config) -> list[str]:
    """The changes that would make a resumed run another experiment."""
    before, after = flatten(saved), flatten(new)
    return [
        f"{name}: {before.get(name)!r} -> {after.get(name)!r}"
        for name in sorted(before | after)
        if before.get(name) != after.get(name) and not (name in KEYS and KEYS[name].resumable)
    ]
