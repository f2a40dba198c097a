"""DeepSpeed ZeRO around the model: gradients in, one AdamW step out.

The loss is a weighted sum over the whole step divided by the sum of the weights, and that sum is known only once
every batch has been decoded. So backward runs on the undivided sum, and AdamW's kernel divides and clips as it reads
the gradients. Batches can then stream through one at a time.
"""

import io
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from neo_train.batch import Batch
from neo_train.config import Config, Precision
from neo_train.model.attention import pack_attention
from neo_train.model.decoder import Block
from neo_train.model.lora import is_adapter
from neo_train.model.neo import Neo
from neo_train.model.parts import trainable_model
from neo_train.model.patch_embed import PatchEmbedder
from neo_train.model.weights import DTYPES, Weights, materialize, shapes
from neo_train.train import sequence
from neo_train.train.flops import Flops
from neo_train.train.hardware import device_memory
from neo_train.train.memory import BUCKET_ELEMENTS, LIVE_PARAMETERS, Footprint
from neo_train.train.saving import Slice
from neo_train.world import PATIENCE, World

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
with redirect_stdout(sys.stderr):  # its logger keeps the stream that it finds on import
    import deepspeed

MOMENTS = ("exp_avg", "exp_avg_sq")


class Engine:
    def __init__(self, model: Neo, weights: Weights | None, config: Config, world: World) -> None:
        """`model` is frozen as it should be and has no storage yet. Only the first rank needs `weights`."""
        self.model, self.world, self.settings = model, world, config.engine
        self.dtype, self.max_grad_norm = DTYPES[config.engine.precision], config.optim.max_grad_norm
        self.shapes, self.flops, self.footprint = shapes(model), Flops.of(model), Footprint.of(model)
        if config.lora.rank:  # only these are saved
            self.shapes = {name: shape for name, shape in self.shapes.items() if is_adapter(name)}
        self._twin = trainable_model(model.arch, config.stage.trains, config.lora).requires_grad_(False)
        memory = int(world.table({"bytes": device_memory(world.device, world.ranks_on_node)})["bytes"].min())
        self.recomputed = {
            context: self.footprint.layers_to_recompute(config.engine, world.size, context, memory)
            for context in config.train.contexts
        }
        if config.engine.sequence_parallel > 1:
            sequence.form_groups(config.engine.sequence_parallel, model.arch)
        materialize(model, weights, world.device, self.dtype)
        if config.engine.compile:
            model.fuse()

        self.adam = adamw(model, config)
        self.adam.register_step_pre_hook(self._set_divisor)
        self._mean_weight = 0.0
        adjust_deepspeed()
        if config.engine.zero_stage == 3:
            _prepare_for_zero_3(model, world.device.type)
        with redirect_stdout(io.StringIO()):  # it prints memory reports
            self.zero = deepspeed.initialize(model=model, optimizer=self.adam, config=zero_config(config, model))[0]

    def local(self, batch: Batch) -> Batch:
        """This rank's part of its pack."""
        ranks = self.settings.sequence_parallel
        if ranks == 1:
            return batch
        part = batch.part(self.world.rank % ranks, ranks)
        return part.map(Tensor.pin_memory) if self.world.device.type == "cuda" else part  # views are pinned already

    def forward(self, batch: Batch) -> Tensor:
        """The log-probabilities of a local batch's targets."""
        self.model.recompute(self.recomputed.get(len(batch.key_start), 0))
        attend = pack_attention(batch.key_start, self.model.masked(batch).key_stop, self.world.device)
        ranks = self.settings.sequence_parallel
        return self.zero(batch, attend if ranks == 1 else sequence.ByHeads(attend, ranks))

    def backward(self, weighted_sum: Tensor) -> None:
        self.zero.backward(weighted_sum, scale_wrt_gas=False)

    def step(self, lr: float, total_weight: float) -> float | None:
        """Apply the gradients and return their norm. With no weight, or a norm that is not finite, drop them."""
        self._mean_weight = total_weight / self.world.size  # DeepSpeed averages over the ranks
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.zero.step()
        return self._grad_norm() if total_weight > 0 and self.zero.was_step_applied() else None

    def _grad_norm(self) -> float:
        return float(self.zero.optimizer._global_grad_norm) / self._mean_weight

    def _set_divisor(self, adam: Any, *call: Any) -> None:
        """The two attributes through which torch's GradScaler steers a fused optimizer."""
        skip = not self._mean_weight > 0
        divisor = 1.0 if skip else self._mean_weight * max(1.0, (self._grad_norm() + 1e-6) / self.max_grad_norm)
        device = "cpu" if self.settings.offload_optimizer else self.world.device
        adam.grad_scale, adam.found_inf = (torch.full((), float(x), device=device) for x in (divisor, skip))

    @contextmanager
    def whole_model(self) -> Iterator[Neo]:
        """A plain model on the same weights, which each rank may call as often as it likes. ZeRO 3 gathers them."""
        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            self._twin.load_state_dict({name: p.detach() for name, p in self.model.named_parameters()}, assign=True)
            yield self._twin
            self._twin.to("meta")

    def slices(self) -> Iterator[Slice]:
        """All ranks' slices together hold each element of each parameter in `shapes` exactly once."""
        rank, optimizer = self.world.rank, self.zero.optimizer
        for number, (name, parameter) in enumerate(self.model.named_parameters()):
            held: Any = parameter  # DeepSpeed adds attributes to it
            if name not in self.shapes:
                continue
            size = math.prod(self.shapes[name])
            if self.settings.zero_stage == 3:
                start = rank * len(held.ds_tensor)
                count = min(len(held.ds_tensor), size - start)  # the last partitions are padded
                if count <= 0:
                    continue
                if not held.requires_grad:
                    yield Slice(name, start, {"weight": held.ds_tensor[:count]})
                    continue
                group, offset, _ = optimizer.grad_position[optimizer.get_param_id(held)]
                master = optimizer.fp32_partitioned_groups_flat[group]
            elif not held.requires_grad:
                if number % self.world.size == rank:
                    yield Slice(name, 0, {"weight": held.detach().view(-1)})
                continue
            elif (mapping := held._hp_mapping) is not None:
                start, count = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
                (master,), offset = (
                    self.adam.param_groups[mapping.param_group_index]["params"],
                    mapping.hp_fragment_address.start,
                )
            else:
                continue
            tensors = {"weight": master.detach(), **{moment: self._state(master)[moment] for moment in MOMENTS}}
            yield Slice(name, start, {key: flat[offset : offset + count] for key, flat in tensors.items()})

    def set_updates(self, count: int) -> None:
        """How many steps AdamW has applied, for its bias correction."""
        for state in self.adam.state.values():
            if state:
                state["step"].fill_(count)

    def _state(self, master: Tensor) -> dict[str, Tensor]:
        state = self.adam.state[master]
        if not state:  # AdamW would make it at its first step
            state.update({moment: torch.zeros_like(master) for moment in MOMENTS}, step=master.new_zeros(()))
        return state

    def close(self) -> None:
        self.zero.destroy()


def adjust_deepspeed() -> None:
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor.*|.*reduce_scatter_tensor.*", FutureWarning)
    # We use none of its C++ operators. Left to itself it probes each one, and a CPU then compiles one for minutes.
    deepspeed.ops.__compatible_ops__ = {}
    # Its own copy of the world would time out after 10 minutes, before the watchdog has shown any stacks.
    deepspeed.utils.groups._WORLD_GROUP = deepspeed.utils.groups._WORLD_GROUP or dist.new_group(timeout=PATIENCE)


def _prepare_for_zero_3(model: Neo, device_type: str) -> None:
    """A block and the patch embedder are each gathered as a whole, which lets them compile as one graph."""
    # Its own `linear` lets gathered weights be freed, but asks this in a way that torch 2.11 cannot compile.
    deepspeed.runtime.zero.linear._get_autocast_device_type = lambda tensor: device_type
    # A "leaf" reduces its gradients once its input has one. So a block's input must always need one, and the
    # patch embedder, whose input is pixels, cannot be a leaf.
    deepspeed.utils.set_z3_leaf_modules(model, [Block])
    model.blocks[0].register_forward_pre_hook(
        lambda block, inputs: (inputs[0].requires_grad_(torch.is_grad_enabled()), *inputs[1:])
    )
    for embedder in (module for module in model.modules() if isinstance(module, PatchEmbedder)):
        for parameter in embedder.parameters():
            deepspeed.zero.register_external_parameter(embedder, parameter)


def adamw(model: nn.Module, config: Config) -> torch.optim.AdamW:
    trained, optim = [p for p in model.parameters() if p.requires_grad], config.optim
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=optim.lr, betas=(optim.beta1, optim.beta2), fused=True)


def zero_config(config: Config, model: nn.Module) -> dict[str, Any]:
    settings = config.engine
    bucket = min(BUCKET_ELEMENTS, sum(p.numel() for p in model.parameters()) // 2 * 2)
    zero: dict[str, Any] = {
        "stage": settings.zero_stage,
        "overlap_comm": settings.zero_stage > 1 and torch.cuda.is_available(),
        "reduce_scatter": settings.zero_stage > 1,  # for stage 1 it only adds two copies around the same all-reduce
        "reduce_bucket_size": bucket,
        "stage3_max_live_parameters": LIVE_PARAMETERS,
        "stage3_max_reuse_distance": LIVE_PARAMETERS,
    }
    if settings.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # a step has as many batches as the schedule says
        "gradient_clipping": 0.0,  # `_set_divisor` clips
        # "immediate" frees each bf16 gradient once it is added to the fp32 sum, which saves 2 bytes a parameter.
        "bf16": {"enabled": settings.precision == Precision.bf16, "immediate_grad_update": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
        "timers": {"throughput": {"enabled": False}},  # they wait for the device
    }
