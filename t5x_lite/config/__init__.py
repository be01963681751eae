"""Loads recipes, applies overrides and validates the result, without importing JAX itself."""

import contextlib
import difflib
import json
import math
import re
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from t5x_lite import parts
from t5x_lite.config import values
from t5x_lite.config.keys import KEYS, TASK_DEFAULTS, Key
from t5x_lite.errors import UserError

Config: TypeAlias = ConfigDict
Overrides = Iterable[str] | Mapping[str, Any]
_RUN_LENGTHS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}
_DECLARING = ("task", "model.architecture")  # The parts that may have keys of their own.
_WITHOUT_KEYS = (*TASK_DEFAULTS, "transformer", "t5", "bert")  # So their configs need no JAX.


def _import(*names: str) -> None:
    """Imports users' own parts. A failure is reported where the part is used, maybe elsewhere."""
    for name in filter(parts.is_outside, names):
        with contextlib.suppress(UserError):
            parts.find(name, "part")


def _parts(task: str, architecture: str) -> list[Any]:
    """Returns the classes of a task and a family, with None for a user's own not yet imported."""
    found = []
    for name, built_in in ((task, parts.TASKS), (architecture, parts.FAMILIES)):
        if name in built_in and name not in _WITHOUT_KEYS:
            found.append(parts.find(built_in[name], "part"))
        elif name not in built_in:
            found.append(parts.if_imported(name))
    return found


def _declared(task: str, architecture: str = "") -> tuple[dict[str, Key], dict[str, Any]]:
    """Returns the keys of a config with this task and family, and the defaults that they change."""
    keys, changed = dict(KEYS), dict(TASK_DEFAULTS.get(task, {}))
    for part in _parts(task, architecture):
        keys |= parts.declared(part, "keys")
        changed |= parts.declared(part, "defaults")
    if mappings := [x for x in keys.keys() - KEYS if isinstance(keys[x].default, Mapping)]:
        raise UserError(f"The key {mappings[0]} holds a mapping. Declare a key for each entry.")
    return keys, changed


def keys_of(config: Config) -> dict[str, Key]:
    """Returns the keys of every config, and those that this one's task and family declare."""
    return _declared(config.task, config.model.architecture)[0]


def _defaults(task: str, architecture: str = "") -> Config:
    keys, changed = _declared(task, architecture)
    if unknown := set(changed) - set(keys):
        raise UserError(f"The defaults of {architecture or task} name no key: {unknown.pop()!r}.")
    config = ConfigDict()
    for name, key in keys.items():
        _add(config, name, key.default)
    named = {"task": task} | ({"model.architecture": architecture} if architecture else {})
    for name, value in (changed | named).items():
        _add(config, name, value)
    return config.lock()


def defaults(task: str = "translation", architecture: str = "") -> Config:
    """Returns the locked config that a recipe for this task and family starts from."""
    _import(task, architecture)
    return _defaults(task, architecture)


def _add(config: Config, name: str, value: Any) -> None:
    *groups, leaf = name.split(".")
    for group in groups:
        if group not in config:
            config[group] = ConfigDict()
        config = config[group]
    config[leaf] = placeholder(value) if isinstance(value, type) else value


def flatten(config: Config | Mapping[str, Any], group: str = "") -> dict[str, Any]:
    """Returns the config as `{"train.steps": 10, ...}`. A key that holds a mapping stays whole."""
    flat = {}
    for name, value in config.items():
        if not isinstance(value, ConfigDict | Mapping):
            flat[group + name] = value
        elif group + name in KEYS:
            flat[group + name] = value.to_dict() if isinstance(value, ConfigDict) else dict(value)
        else:
            flat |= flatten(value, f"{group}{name}.")
    return flat


def from_dict(saved: Mapping[str, Any]) -> Config:
    """Rebuilds a saved config. A key that it lacks takes the value from before it existed."""
    flat = flatten(saved)
    config = _defaults(flat["task"], flat.get("model.architecture", "")).unlock()
    earlier = {name: key.before for name, key in keys_of(config).items() if key.before is not ...}
    for name, value in (earlier | flat).items():
        _add(config, name, value)
    return config.lock()


def recipes() -> dict[str, Path]:
    """Lists the bundled recipes, which are package data in a wheel and `configs/` in a checkout."""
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
    if path.resolve() in [bundled.resolve() for bundled in recipes().values()]:
        vars(config)["_bundled"] = flatten(config)
    return config.lock()


def as_mapping(changes: Overrides) -> Mapping[str, Any]:
    if isinstance(changes, Mapping):
        return flatten(changes)
    flags = [flag.removeprefix("--config.").partition("=") for flag in changes]
    return {name: value if equals else True for name, equals, value in flags}


def overrides_of(config: Config) -> frozenset[str]:
    """Returns the keys that were overridden, even with their default values."""
    return vars(config).get("_overridden", frozenset())


def chosen(config: Config) -> set[str]:
    """Returns the keys that were overridden, or that the recipe changed from their defaults."""
    usual = flatten(_defaults(config.task, config.model.architecture))
    changed = {name for name, value in flatten(config).items() if value != usual.get(name, value)}
    return changed | overrides_of(config)


def is_set_by_user(config: Config, name: str) -> bool:
    """Tells whether a key was overridden, or differs from its default or bundled recipe."""
    usual = flatten(_defaults(config.task, config.model.architecture))
    usual |= vars(config).get("_bundled", {})
    return name in overrides_of(config) or flatten(config)[name] != usual.get(name)


def assign(config: Config, settings: Mapping[str, Any]) -> None:
    """Sets keys in place, without their counting as overridden."""
    for name, value in settings.items():
        _set(config, name, value)


def _with_new_parts(config: Config, changes: Mapping[str, Any]) -> Config:
    """Copies a config, with the keys and defaults of any task or family that `changes` names."""
    flat = flatten(config)
    new = {name: changes[name] for name in _DECLARING if isinstance(changes.get(name), str)}
    _import(*new.values())
    before, after = ([names[name] for name in _DECLARING] for names in (flat, flat | new))
    if before == after:
        return from_dict(flat)
    usual, kept = flatten(_defaults(*after)), chosen(config)
    gone = _declared(*before)[0].keys() - usual.keys()
    # Only what a class declares: a recipe keeps its TASK_DEFAULTS, whichever task it is given.
    classes = _parts(*before) + _parts(*after)
    reset = {name for part in classes for name in parts.declared(part, "defaults")} - kept
    own = {name: value for name, value in flat.items() if name not in gone | reset}
    return from_dict(usual | own | new)


def _set(config: Config, name: str, value: Any) -> None:
    known, keys = flatten(config), keys_of(config)
    group, _, leaf = name.rpartition(".")
    if isinstance(known.get(group), dict):  # One entry of a mapping.
        return _set(config, group, known[group] | {leaf: values.literal(value)})
    if name not in known:
        for key in filter(lambda key: parts.is_outside(config[key]), _DECLARING):
            if parts.if_imported(config[key]) is None and key in overrides_of(config):
                parts.find(config[key], key)  # Its failure is the likelier cause.
        same_leaf = [key for key in known if key.endswith("." + leaf)]
        near = difflib.get_close_matches(name, known, 1, 0.8) or same_leaf
        near = near or difflib.get_close_matches(name, known, 1, 0)
        raise UserError(f"Unknown config key {name!r}. Did you mean {near[0]!r}?")
    section = config[group] if group else config
    kind = dict if isinstance(known[name], dict) else section.get_type(leaf)
    if name in keys and "true" in keys[name].choices and str(value) in ("True", "False"):
        value = str(value).lower()  # Such a key is text only because it may also be `auto`.
    if value is True and kind is not bool:
        raise UserError(f"{name} needs a value: --config.{name}=VALUE")
    optional = keys[name].default is kind if name in keys else kind is not str
    try:
        with section.unlocked():  # A mapping may gain entries.
            section[leaf] = None if value is None else values.parse(name, value, kind, optional)
    except TypeError:
        raise UserError(f"{name} takes a {kind.__name__}, not {value!r}.") from None


def override(config: Config, changes: Overrides) -> Config:
    """Returns a copy with `--config.KEY=VALUE` flags, or a `{KEY: value}` mapping, applied."""
    changes = as_mapping(changes)
    overridden, bundled = overrides_of(config) | set(changes), vars(config).get("_bundled", {})
    config = _with_new_parts(config, changes)
    # These lie beside the keys, so that they are never saved.
    vars(config).update(_overridden=overridden, _bundled=bundled)
    for name, value in changes.items():
        _set(config, name, value)
        if name in _RUN_LENGTHS and config[name] and _RUN_LENGTHS[name] not in changes:
            _set(config, _RUN_LENGTHS[name], None)
    stops_early = "train.patience" in changes and config.train.patience
    if stops_early and "eval.checkpoint" not in overridden and config.eval.checkpoint == "latest":
        config.eval.checkpoint = "best"
    validate(config)
    return config


def load(recipe: str | Path | Config, overrides: Overrides = ()) -> Config:
    """Returns a validated config from a recipe's name, `NAME:ARGUMENT`, a file or a config."""
    config = recipe if isinstance(recipe, ConfigDict) else _read_recipe(str(recipe))
    changes = as_mapping(overrides)
    _import(*(config[name] for name in _DECLARING if name not in changes))
    return override(config, changes)


get_config = load


def validate(config: Config) -> None:
    """Refuses what is wrong whatever the data and devices."""
    for name, key in keys_of(config).items():
        value = config[name]
        if value is None:
            if not isinstance(key.default, type):
                raise UserError(f"{name} needs a value.")
        elif key.choices and value not in (*key.choices, key.before):
            raise UserError(
                f"{name} is {value!r}; choose from {', '.join(map(repr, key.choices))}."
            )
        elif key.low is not None and not key.low <= value < (key.below or math.inf):
            limit = f" and below {key.below}" if key.below else " and finite"
            raise UserError(f"{name} is {value}; it must be at least {key.low}{limit}.")
        elif isinstance(value, float) and math.isnan(value):
            raise UserError(f"{name} is nan; it must be a number.")
    for name, built_in in zip(_DECLARING, (parts.TASKS, parts.FAMILIES), strict=True):
        if config[name] not in built_in and not parts.is_outside(config[name]):
            raise UserError(
                f"Unknown {name} {config[name]!r}. Use {', '.join(built_in)} or module:object."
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


def as_begun(config: Config, stored: Config, lacked: Iterable[str]) -> Config:
    """Returns `config` for resuming a run that began before the keys `lacked` existed.

    Those that nobody chose keep the run's values, whatever today's defaults are.
    """
    keys, new = keys_of(config), override(config, ())
    for name in set(lacked) - chosen(config):
        if name in keys and not keys[name].resumable:
            _set(new, name, flatten(stored).get(name))
    return new


def differences(saved: Config, new: Config) -> list[str]:
    """Lists the changes that would make a resumed run another experiment."""
    # JSON has no tuples.
    before, after = (json.loads(json.dumps(flatten(config))) for config in (saved, new))
    keys = keys_of(new)
    return [
        f"{name}: {before.get(name)!r} -> {after.get(name)!r}"
        for name in sorted(before | after)
        if before.get(name) != after.get(name) and not (name in keys and keys[name].resumable)
    ]
