"""`torch.compile`, set up so that nothing compiles again once a run is warm."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def keep_kernels_in(folder: Path) -> None:
    """torch's own choice is in /tmp, which a requeued job finds empty. A user's choice stands."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if cache_dir() == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def compiled(function: Callable) -> Callable:
    """One graph of fixed sizes, with room for a variant per context length, freeze pattern and grad mode."""
    torch._dynamo.config.recompile_limit = 128
    # Its warning against in-place operations in a recomputed block is meant for us, not for users.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
    # torch's cache knows our operators only by name, and would reuse an older version's backward.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    torch.compiler.config.cache_key_tag = hashlib.sha256(sources).hexdigest()
    return torch.compile(function, fullgraph=True, dynamic=False)


def compiled_for_any_rows(function: Callable) -> Callable:
    """For tensors that share a first size, which differs from call to call."""
    fused = compiled(function)

    def call(*tensors: Tensor, **flags: bool) -> Any:
        if len(tensors[0]) < 2:  # torch would compile 0 rows and 1 row apart
            return function(*tensors, **flags)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return fused(*tensors, **flags)

    return call
