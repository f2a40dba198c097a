"""From Hydra overrides to a checked `Config`. A wrong setting fails here, before torch is even imported."""

import difflib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from neo_train.config import DEFAULT_PROMPT, TOKEN_SIDE, Config, Design, Source, Train
from neo_train.config_files import copy_users, write_primary
from neo_train.errors import UserError
from neo_train.files import shipped
from neo_train.recipes import recipe_prompt

MAX_CONTEXT = 2**20
NAME = re.compile(r"\w[\w.+-]*")

# Paths and prompts hold braces, commas and spaces, which Hydra's grammar would misread unless quoted.
TEXT_SETTINGS = {
    "init_from", "run.dir", "model.backbone", "model.pre_buffer_from", "vision.encoder",
    "data.shards", "data.validation", "data.root", "data.prompt",
}  # fmt: skip

HINTS = {  # by a part of OmegaConf's message
    "Interpolation key": r"To keep ${...} as text, write \${...}.",
    "is not a ListConfig": "Write a list in brackets, as in [a].",
    "is not a subclass of": "It takes settings, as in {name: value}.",
}

APPLIES_TO = {
    "model.pre_buffer_layers model.pre_buffer_from model.spatial_qk model.causal_images": {Design.native},
    "vision.encoder vision.side": {Design.projector, Design.resampler, Design.gated},
    "vision.mlp vision.merge": {Design.projector},
    "vision.tiles": {Design.projector, Design.resampler},
    "vision.queries": {Design.resampler, Design.gated},
    "vision.gate_every": {Design.gated},
}

RULES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "above 0",
        lambda value: 0 < value < math.inf,
        """stage.samples data.min_pixels data.max_pixels data.max_frame_pixels data.fps data.sample_timeout_s
        train.steps train.samples train.epochs train.pack_tokens train.tokens_per_step train.packs_per_step
        optim.max_grad_norm engine.sequence_parallel checkpoint.every_steps checkpoint.every_minutes
        checkpoint.keep validation.every_steps validation.samples validation.max_new_tokens run.time_limit_minutes
        run.stall_timeout_s train.dpo_beta lora.rank lora.alpha
        vision.side vision.tiles vision.queries vision.gate_every""",
    ),
    (
        "0 or more",
        lambda value: 0 <= value < math.inf,
        """model.pre_buffer_layers model.default_pre_buffer_layers data.max_frames data.workers optim.lr
        optim.weight_decay engine.recompute_layers run.seed""",
    ),
    ("from 0 to 1", lambda value: 0 <= value <= 1, "data.max_drop_share optim.final_lr_share"),
    ("from 0 to below 1", lambda value: 0 <= value < 1, "optim.warmup_share optim.beta1 optim.beta2"),
    ("1, 2 or 3", lambda value: value in (1, 2, 3), "engine.zero_stage"),
    ("a positive multiple of 4", lambda value: value > 0 and value % 4 == 0, "model.patch_channels"),
    ("a plain folder name", lambda value: bool(NAME.fullmatch(value)), "stage.name stage.after"),
    ("a path", lambda value: bool(value.strip()), "run.dir init_from data.shards data.validation model.backbone"),
    ("at least one part", bool, "stage.trains"),
]


def load_config(overrides: Sequence[str], config_dir: Path | None = None) -> Config:
    folders = [shipped("conf"), shipped("data_recipes"), *([config_dir.absolute()] if config_dir else [])]
    search_path = ",".join(_quoted(f"file://{folder}") for folder in folders)
    ConfigStore.instance().store("schema", Config)
    try:
        with TemporaryDirectory() as first, initialize_config_dir(first, version_base="1.3"):
            write_primary(Path(first), [override.partition("=")[0] for override in overrides])
            if config_dir:
                copy_users(config_dir, Path(first))
            composed = compose("train", [f"hydra.searchpath=[{search_path}]", *map(_protected, overrides)])
        # Merging onto the schema again catches `+optim.lrr=1`, which Hydra lets through.
        config = OmegaConf.to_object(OmegaConf.merge(Config, OmegaConf.to_container(composed)))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UserError(_explain(error)) from None
    except RecursionError:
        raise UserError(f"A file in {config_dir} lists itself in its defaults.") from None
    assert isinstance(config, Config)
    _check(config)
    return config


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(OmegaConf.structured(config))


def flat_settings(config: Config) -> dict[str, Any]:
    """Each setting by its dotted name."""
    settings: dict[str, Any] = {}
    for group, value in asdict(config).items():
        settings |= {f"{group}.{name}": v for name, v in value.items()} if isinstance(value, dict) else {group: value}
    return settings


def sources_of(config: Config) -> list[Source]:
    """What the run trains on, with each source's `shards` and `prompt` filled in."""
    data = config.data

    def filled(source: Source) -> Source:
        shards = source.shards or f"{data.root.rstrip('/')}/{source.name}"
        prompts = source.prompt, data.prompt, recipe_prompt(source.name, shards), DEFAULT_PROMPT
        return replace(source, shards=shards, prompt=next(prompt for prompt in prompts if prompt is not None))

    sources = [Source("data", data.shards, validation=data.validation)] if data.shards else data.mixture
    return list(map(filled, sources))


def length_of(config: Config) -> Train:
    """`config.train`, with the stage's own length where that applies."""
    train = config.train
    is_weighted = not config.data.shards and config.data.mixture[0].weight
    return replace(train, samples=config.stage.samples) if is_weighted and not (train.steps or train.samples) else train


def _quoted(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def _protected(override: str) -> str:
    name, equals, value = override.partition("=")
    if not equals and not override.startswith("~"):
        raise UserError(f"{override!r} is not NAME=VALUE. If the shell expanded a pattern, put it in quotes.")
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return f"{name}={_quoted(value)}" if name in TEXT_SETTINGS and value != "null" and not is_quoted else override


def _explain(error: BaseException) -> str:
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    name = next((key for cause in causes if (key := getattr(cause, "full_key", None))), None)
    text = "\n".join(map(str, causes))
    if "missing mandatory value" in text.lower():
        return f"{name} is required: add {name}=..."
    if unknown := re.search(r"Key '(.*?)' not in", text) or re.search(r"Could not override '(.*?)'", text):
        name = name if str(name).endswith(unknown[1]) else unknown[1]
        close = difflib.get_close_matches(str(name), flat_settings(Config()), n=1)
        return f"There is no setting {name}." + (f" Did you mean {close[0]}?" if close else "")
    if wrong := re.search(r"while composing config:\s*(.*)\s*full_key: (\S*)", text):
        return f"{wrong[2] or text.partition(':')[0]}: {_with_hint(wrong[1])}"
    if name:
        return f"{name}: {_with_hint(str(causes[-1]).splitlines()[0])}"
    summary = " ".join(str(error).partition("Config search path")[0].partition("See https")[0].split())
    return f"{error.override}: {summary}" if isinstance(error, OverrideParseException) else summary


def _with_hint(problem: str) -> str:
    return " ".join([problem.rstrip(".") + ".", *(hint for sign, hint in HINTS.items() if sign in problem)])


def _check(config: Config) -> None:
    settings = flat_settings(config)
    for wanted, holds, names in RULES:
        for name in names.split():
            if settings[name] is not None and not holds(settings[name]):
                raise UserError(f"{name}={settings[name]!r} must be {wanted}.")
    data, train = config.data, config.train
    if not TOKEN_SIDE**2 <= data.max_pixels >= data.min_pixels:
        raise UserError(
            f"data.max_pixels={data.max_pixels} must be at least {TOKEN_SIDE**2} and at least "
            f"data.min_pixels={data.min_pixels}. Both are areas: 512x512 is 262144."
        )
    lengths = [name for name in ("train.steps", "train.samples", "train.epochs") if settings[name]]
    if len(lengths) > 1:
        raise UserError(f"{' and '.join(lengths)} each give the run's length. Set all but one to null.")
    contexts, ranks = train.contexts, config.engine.sequence_parallel
    if not contexts or contexts != sorted(contexts) or contexts[0] < 2 or contexts[-1] > MAX_CONTEXT:
        raise UserError(
            f"train.context or train.pack_tokens gives {contexts}: lengths must rise, from 2 to {MAX_CONTEXT}."
        )
    if any(context % ranks for context in contexts):
        raise UserError(f"engine.sequence_parallel={ranks} must divide each pack length in {contexts}.")
    if config.stage.name == config.stage.after:
        raise UserError(f"stage.name and stage.after are both {config.stage.name}, but no stage can start from itself.")
    if config.init_from and config.model.pre_buffer_from:
        raise UserError("init_from already gives the whole model, so model.pre_buffer_from would be ignored.")
    if config.lora.alpha and not config.lora.rank:
        raise UserError("lora.alpha would be ignored without lora.rank.")
    if (config.lora.rank or train.dpo_beta) and not (config.init_from or config.stage.after):
        raise UserError("LoRA and DPO start from a trained model. Set init_from=CHECKPOINT.")
    if data.validation and not data.shards:
        raise UserError("data.validation goes with data.shards. In a mixture, give a source its own `validation`.")
    _check_design(config, settings)
    _check_sources(sources_of(config), config)


def _check_design(config: Config, settings: dict[str, Any]) -> None:
    defaults = flat_settings(Config())
    for names, designs in APPLIES_TO.items():
        for name in names.split():
            if config.vision.design not in designs and settings[name] != defaults[name]:
                raise UserError(f"{name} does not apply to vision={config.vision.design}.")


def _check_sources(sources: list[Source], config: Config) -> None:
    if not sources:
        raise UserError("There is nothing to train on: set data.shards, or list sources in data.mixture.")
    names = [source.name for source in sources]
    for source in sources:
        if names.count(source.name) > 1 or not NAME.fullmatch(source.name):
            raise UserError(f"data.mixture: the name {source.name!r} must be a plain word, used once.")
        if (source.weight is None) != (sources[0].weight is None):
            raise UserError(f"data.mixture: only one of {names[0]} and {source.name} has a weight. Give all or none.")
        if source.weight is not None and not 0 < source.weight < math.inf:
            raise UserError(f"data.mixture: the weight of {source.name} is {source.weight}; it must be above 0.")
    train = config.train
    if sources[0].weight is not None and (train.epochs or not (train.steps or train.samples or config.stage.samples)):
        raise UserError("A weighted mixture has no epochs: give its length as train.steps or train.samples.")
