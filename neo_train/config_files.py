"""The files that Hydra composes first: `train.yaml` in this command's order, and a user's stages, models and designs.

Hydra needs a `# @package` line at a file's very first byte, and knows no dotted names, so it gets tidied copies.
"""

from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from neo_train.config import Config
from neo_train.errors import UserError
from neo_train.files import shipped
from neo_train.recipes import read_yaml

GROUPS = ("stage", "model", "vision")  # Hydra reads a user's other folders as they are
SECTIONS = {field.name for field in fields(Config)} - {"init_from"}


def write_primary(out: Path, overridden: Collection[str]) -> None:
    """A model or design that the command line chooses outranks the stage. The default ones do not."""
    primary, chosen = read_yaml(shipped("conf") / "train.yaml"), set(overridden) - {"stage"}
    primary["defaults"].sort(key=lambda entry: isinstance(entry, dict) and not chosen.isdisjoint(entry))
    _write(out / "train.yaml", primary)


def copy_users(folder: Path, out: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"--config-dir {folder} is not a folder.")
    for path in sorted(path for suffix in ("yaml", "yml") for path in folder.glob(f"*/[!.]*.{suffix}")):
        name = path.relative_to(folder).with_suffix(".yaml")
        if any((shipped(ours) / name).exists() for ours in ("conf", "data_recipes")):
            raise UserError(f"{path} has the name of a built-in config, which would hide it. Rename it.")
        if (out / name).exists():
            raise UserError(f"{path} and {name.name} have the same name. Rename one.")
        if path.parent.name in GROUPS:
            _write(out / name, _tidied(path))


def _tidied(path: Path) -> dict[str, Any]:
    """A file that names no group holds the settings of its own."""
    settings, group = _settings(path), path.parent.name
    defaults = settings.pop("defaults", None) or []
    if not settings.keys() & {*SECTIONS, "init_from"}:
        settings = {group: settings}
    if group == "stage" and isinstance(stage := settings.setdefault("stage", {}), dict):
        stage.setdefault("name", path.stem)  # and not that of the stage that it builds on
    if isinstance(data := settings.get("data"), dict) and data.get("shards") and data.get("mixture"):
        raise UserError(f"{path} has data.shards, so its data.mixture would be ignored. Keep one.")
    return {"defaults": defaults if isinstance(defaults, list) else [defaults], **settings}


def _settings(path: Path) -> Any:
    """A name may be dotted, as on the command line."""
    node = OmegaConf.create()
    for name, value in read_yaml(path).items():
        if value is not None or name not in SECTIONS:  # a section may have all its lines commented out
            try:
                OmegaConf.update(node, str(name), value)
            except (OmegaConfBaseException, TypeError, ValueError):
                raise UserError(f"{path}: {name} does not fit with the lines before it.") from None
    return OmegaConf.to_container(node)


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text("# @package _global_\n" + OmegaConf.to_yaml(settings), "utf-8")
