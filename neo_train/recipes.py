"""Recipes: where a data source comes from, and how its rows are read."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from neo_train.config import MEDIA_FIELDS, OTHER_FIELDS, TEXT_FIELDS
from neo_train.errors import UserError
from neo_train.files import shipped

PROMPT_FILE = ".prepare/prompt.txt"  # where `prepare` leaves a recipe's prompt, within the shards' folder


@dataclass
class Recipe:
    origin: str = ""  # where to download it
    licence: str = ""
    format: str = ""  # for readers; the files' own names and contents decide how they are read
    files: list[str] = field(default_factory=lambda: [""])  # patterns within the downloaded folder
    media_root: str | None = None  # within that folder; by default media paths start at each file's own folder
    fields: dict[str, str] = field(default_factory=dict)  # our field's name: the source's
    prompt: str | None = None  # the question before its captions


def load_recipe(name: str) -> Recipe:
    """A shipped recipe by name, or a YAML file."""
    path = Path(name) if name.lower().endswith((".yaml", ".yml")) else _shipped_recipe(name)
    if not path.is_file():
        known = ", ".join(sorted(path.stem for path in _shipped_recipe("any").parent.glob("*.yaml")))
        raise UserError(f"There is no recipe {name}. Give a YAML file, or one of: {known}.")
    settings = read_yaml(path)
    if isinstance(settings.get("files"), str):
        settings["files"] = [settings["files"]]
    try:
        recipe = OmegaConf.to_object(OmegaConf.merge(Recipe, settings))
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from None
    assert isinstance(recipe, Recipe)
    ours = (*MEDIA_FIELDS, *TEXT_FIELDS, *OTHER_FIELDS)
    if unknown := [name for name in recipe.fields if name not in ours]:
        raise UserError(f"{path}: `fields` maps our names to the source's. {unknown[0]} is none of: {', '.join(ours)}.")
    return recipe


def read_yaml(path: Path) -> dict[Any, Any]:
    """A file of settings. Its ${references} are left for later."""
    try:
        settings = OmegaConf.to_container(OmegaConf.load(path))
    except (OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold lines of NAME: VALUE, not a list.")
    return settings


def recipe_prompt(name: str, shards: str) -> str | None:
    """That of the recipe that these shards were prepared with, or else of the shipped one with the source's name."""
    if os.path.isfile(path := Path(shards).expanduser() / PROMPT_FILE):  # noqa: PTH113 (a long pattern is no error)
        return path.read_text("utf-8")
    return load_recipe(name).prompt if _shipped_recipe(name).is_file() else None


def _shipped_recipe(name: str) -> Path:
    return shipped("data_recipes") / "sources" / f"{name}.yaml"
