"""Weights in safetensors files. They move one tensor at a time, so the host never holds a whole model."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from neo_train.config import Precision
from neo_train.errors import UserError
from neo_train.files import atomic_file, check_downloaded, read_json, write_json

DTYPES = {Precision.bf16: torch.bfloat16, Precision.fp32: torch.float32}
FILE_BYTES = 2**31
INDEX = "model.safetensors.index.json"


class Lazy(NamedTuple):
    """A tensor that is read, or made, only when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


Weights = dict[str, Lazy]


def read_weights(folder: Path) -> Weights:
    names = sorted(set(read_json(folder / INDEX)["weight_map"].values())) if (folder / INDEX).exists() else None
    weights = {}
    for path in (folder / name for name in names or ["model.safetensors"]):
        if not path.is_file():
            raise UserError(f"{path} does not exist. Weights are read from safetensors files only.")
        check_downloaded(path)
        try:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    weights[name] = Lazy(tuple(file.get_slice(name).get_shape()), partial(read_tensor, path, name))
        except SafetensorError as error:
            raise UserError(f"{path} is damaged or incomplete: {error}") from None
    return weights


def read_tensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def write_weights(folder: Path, weights: Weights, dtype: torch.dtype) -> None:
    """One file, or several with an index, as transformers names them."""
    sizes = {name: math.prod(lazy.shape) * dtype.itemsize for name, lazy in weights.items()}
    groups = group_by_size(sizes, FILE_BYTES)
    file_of: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = "model.safetensors" if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        with atomic_file(folder / file) as draft:
            save_file({name: weights[name].read().to(dtype).contiguous() for name in names}, draft, {"format": "pt"})
            draft.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask
        file_of |= dict.fromkeys(names, file)
    if len(groups) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of})


def group_by_size(sizes: dict[str, int], limit: int) -> list[list[str]]:
    """Runs of names, in order, whose sizes sum to at most `limit` unless one alone is larger."""
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room or not groups:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    return groups


def shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def check_weights(weights: Weights, expected: dict[str, tuple[int, ...]], origin: str) -> None:
    misshapen = [
        f"{name} is {list(weights[name].shape)}, not {list(shape)}"
        for name, shape in expected.items()
        if name in weights and weights[name].shape != shape
    ]
    faults = {
        "missing": expected.keys() - weights.keys(),
        "unexpected": weights.keys() - expected.keys(),
        "misshapen": misshapen,
    }
    if any(faults.values()):
        listed = "; ".join(f"{len(names)} {fault} ({_some(names)})" for fault, names in faults.items() if names)
        raise UserError(f"{origin}: the tensors do not fit the model: {listed}.")


def _some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")


def materialize(model: nn.Module, weights: Weights | None, device: torch.device, dtype: torch.dtype) -> None:
    """Give the model storage and fill it. Without `weights`, the values are left for a broadcast to fill."""
    model.to(dtype).to_empty(device=device)
    if weights is not None:
        for name, parameter in model.named_parameters():
            parameter.detach().copy_(weights[name].read())
