"""The YAML files of a `--config-dir`, as the configs that Hydra composes.

We read them ourselves because Hydra finds a file's `# @package` line only at its very first byte, and would let the
built-in model's values replace those of a user's stage.
"""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from neo_train.config import Config
from neo_train.errors import UserError
from neo_train.files import shipped
from neo_train.recipes import read_yaml

LAST = "own_stage"  # the group that applies a user's stage once more, after the model and vision files


class UserConfig(NamedTuple):
    group: str
    name: str
    node: dict[str, Any]
    package: str | None  # None puts its settings under its group's name


def user_configs(folder: Path) -> Iterator[UserConfig]:
    if not folder.is_dir():
        raise UserError(f"--config-dir {folder} is not a folder.")
    paths = sorted(path for suffix in ("yaml", "yml") for path in folder.glob(f"[!.]*/[!.]*.{suffix}"))
    stages = [path.stem for path in paths if path.parent.name == "stage"]
    for path in paths:
        group, node = path.parent.name, _settings(path)
        if any((shipped(ours) / group / f"{path.stem}.yaml").exists() for ours in ("conf", "data_recipes")):
            raise UserError(f"{path} has the name of a built-in config, which would hide it. Rename it.")
        if path.suffix == ".yml" and path.with_suffix(".yaml") in paths:
            raise UserError(f"{path} and {path.stem}.yaml have the same name. Rename one.")
        is_global = bool(node.keys() & {field.name for field in fields(Config)})
        if group != "stage":
            yield UserConfig(group, path.stem, node, "_global_" if is_global else None)
            continue
        defaults = node.pop("defaults", None) or []
        defaults = defaults if isinstance(defaults, list) else [defaults]
        node = node if is_global else {"stage": node}
        if isinstance(stage := node.setdefault("stage", {}), dict):
            stage.setdefault("name", path.stem)  # and not that of the stage that it builds on
        choices = [entry for entry in defaults if isinstance(entry, dict) and "override " in "".join(map(str, entry))]
        bases = [entry for entry in defaults if entry not in choices]
        own_bases = [entry for entry in bases if entry in stages]
        yield UserConfig(group, path.stem, {"defaults": bases, **node}, "_global_")
        yield UserConfig(LAST, path.stem, {"defaults": own_bases + choices, **node}, "_global_")


def _settings(path: Path) -> dict[str, Any]:
    """A name may be dotted, as on the command line."""
    node = OmegaConf.create()
    for name, value in read_yaml(path).items():
        if value is not None or "." in str(name) or name == "init_from":  # not a group whose lines are commented out
            try:
                OmegaConf.update(node, str(name), value)
            except (OmegaConfBaseException, TypeError, ValueError):
                raise UserError(f"{path}: {name} does not fit with the lines before it.") from None
    settings: Any = OmegaConf.to_container(node)
    if isinstance(data := settings.get("data"), dict) and data.get("shards") and data.get("mixture"):
        raise UserError(f"{path} has data.shards, so its data.mixture would be ignored. Keep one.")
    return settings
