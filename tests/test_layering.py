"""Imports run one way."""

import ast

from tests.helpers import ROOT

LEVELS = {
    "errors": 0,
    "files": 1,
    "pages": 1,
    "config": 1,
    "recipes": 2,
    "batch": 2,
    "config_files": 2.5,
    "compose": 3,
    "data": 4,
    "model": 4,
}
LEVELS |= {
    "infer": 5,
    "world": 5,
    "evaluation": 6,
    "train": 7,
    "plan": 8,
    "report": 8,
    "demo": 9,
    "cli": 10,
    "__main__": 11,
    "__init__": 0,
}
ONLY_IN = {"deepspeed": {"train"}, "wandb": {"train"}, "hydra": {"compose"}}


def test_each_part_imports_only_from_those_below_it():
    for path in (ROOT / "neo_train").rglob("*.py"):
        part = path.relative_to(ROOT / "neo_train").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            names = (
                [node.module]
                if isinstance(node, ast.ImportFrom)
                else [n.name for n in node.names]
                if isinstance(node, ast.Import)
                else []
            )
            for package, *rest in (name.split(".") for name in names):
                assert part in ONLY_IN.get(package, {part}), path
                if package == "neo_train" and rest[0] != part:
                    assert LEVELS[rest[0]] < LEVELS[part] and (rest[0] != "compose" or LEVELS[part] > 6), path
