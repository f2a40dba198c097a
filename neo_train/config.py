"""Every setting, with its type and default. `conf/` holds the values of each stage and model."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import Any, NamedTuple

TOKEN_SIDE = 32  # one visual token covers this many pixels each way
MAX_ANSWER_TOKENS = 64  # in an evaluation
DEFAULT_PROMPT = "Describe the image."

# The fields of a row of data, which a recipe may map.
MEDIA_FIELDS = ("image", "images", "video", "videos")
DIALOGUE_FIELDS = ("conversations", "messages", "conversation")
TEXT_FIELDS = (*DIALOGUE_FIELDS, "texts", "caption", "text", "completion")  # a row is read by one of these
OTHER_FIELDS = ("id", "system", "objects", "prompt", "question", "chosen", "rejected", "rejected_response")


class Part(StrEnum):
    patch_embed = auto()
    pre_buffer = auto()
    spatial_qk = auto()  # the H/W projections and H/W norms of the backbone's layers
    backbone = auto()
    encoder = auto()  # of a modular design
    connector = auto()  # its projector, resampler and gated blocks


class Design(StrEnum):
    native = auto()
    projector = auto()
    resampler = auto()
    gated = auto()


class Weighting(StrEnum):
    token = auto()
    sqrt = auto()
    sample = auto()


class Precision(StrEnum):
    bf16 = auto()
    fp32 = auto()


class VideoDecoder(StrEnum):
    pyav = auto()
    decord = auto()


class WandbMode(StrEnum):
    online = auto()
    offline = auto()
    disabled = auto()


class Views(NamedTuple):
    """How a modular design takes a picture: as square tiles, after a view of the whole if there are several."""

    side: int
    tiles: int  # the most each way
    tokens: int  # for each view


@dataclass
class MediaLimits:
    """How large pictures become. A checkpoint records the limits that it was trained with."""

    min_pixels: int = 256 * 256  # smaller pictures are enlarged
    max_pixels: int = 4096 * 4096  # larger images are shrunk
    max_frame_pixels: int = 360 * 640  # larger video frames are shrunk
    max_frames: int = 128  # a video's most frames; with 0, samples with a video are skipped
    fps: float = 2.0  # frames taken from each second of video


@dataclass
class Source:
    name: str = "???"  # labels its metrics
    shards: str | None = None  # its DATA; by default the folder of its name in data.root
    weight: float | None = None  # its share of the samples; give every source one, or none
    prompt: str | None = None  # the question before a caption; by default as data.prompt
    validation: str | None = None  # held-out DATA


@dataclass
class Data(MediaLimits):
    shards: str | None = None  # DATA to train on, in place of the mixture
    validation: str | None = None  # held-out DATA that goes with data.shards
    mixture: list[Source] = field(default_factory=list)  # the sources to draw from
    root: str = "data"  # the folder of the mixture's sources
    prompt: str | None = None  # the question before a caption; by default its recipe's, or "Describe the image."
    end_of_text: bool = False  # end answers with the backbone's end-of-text token, not <|im_end|>
    video_decoder: VideoDecoder = VideoDecoder.pyav  # pyav, or decord, which refuses the formats that it misreads
    workers: int | None = None  # decoding processes a rank; by default its share of the cores, up to 8
    sample_timeout_s: float = 300.0  # a sample that twice takes longer to decode is dropped
    max_drop_share: float = 0.01  # past this share of undecodable samples, the run saves and stops


@dataclass
class Stage:
    name: str = "???"  # the stage's folder within the run
    trains: list[Part] = field(
        default_factory=lambda: [part for part in Part if part != Part.encoder]
    )  # the others are frozen
    after: str | None = None  # the stage whose final/ it starts from
    samples: int | None = None  # the length on a weighted mixture, unless train gives one


@dataclass
class Model:
    backbone: str | None = None  # a Qwen3 or Llama text model, as a hub id or folder
    backbone_config: dict[str, Any] = field(default_factory=dict)  # with no backbone, the sizes of a random one
    pre_buffer_layers: int | None = None  # the depth of a new Pre-Buffer, or of one that is not recorded
    default_pre_buffer_layers: int = 0  # the depth of a new Pre-Buffer, without the setting above
    pre_buffer_from: str | None = None  # a NEO checkpoint that gives the patch embedder and Pre-Buffer
    patch_channels: int = 1024  # the width between the two convolutions
    spatial_qk: bool = True  # false leaves out the H and W parts of queries and keys
    causal_images: bool = False  # true makes attention causal inside a picture too


@dataclass
class Vision:
    design: Design = Design.native  # native, projector, resampler or gated; vision=NAME sets it
    encoder: str = "google/siglip-base-patch16-224"  # a SigLIP, CLIP or DINOv2 model, as a hub id or folder
    side: int | None = None  # of the encoder's input in pixels; by default its own
    mlp: bool = True  # false makes the projector one linear layer
    merge: bool = False  # the projector joins each 2x2 features into one token
    tiles: int = 1  # the most tiles each way that a large image is cut into, beside a view of the whole
    queries: int = 64  # the resampler's, and the latents of gated cross-attention
    gate_every: int = 4  # decoder layers for each gated block


@dataclass
class Train:
    steps: int | None = None  # the run's length; give at most one of steps, samples and epochs
    samples: int | None = None  # the run's length in samples
    epochs: float | None = None  # the run's length in passes over unweighted data; by default one
    context: list[int] = field(default_factory=lambda: [16_384])  # pack lengths, each for an equal share of the run
    pack_tokens: int | None = None  # one fixed pack length, in place of train.context
    tokens_per_step: int = 2**20  # tokens over all ranks, rounded to whole packs
    packs_per_step: int | None = None  # packs over all ranks, in place of train.tokens_per_step
    loss_weighting: Weighting = Weighting.sqrt  # token, sqrt or sample: n targets weigh 1, 1/sqrt(n) or 1/n
    dpo_beta: float | None = None  # train on preference pairs with DPO; higher stays nearer the starting weights

    @property
    def contexts(self) -> list[int]:
        return [self.pack_tokens] if self.pack_tokens else self.context

    def packs_at(self, context: int) -> int:
        return self.packs_per_step or max(1, round(self.tokens_per_step / context))


@dataclass
class Lora:
    rank: int | None = None  # train only adapters of this rank, on the projections of the parts in stage.trains
    alpha: float | None = None  # an adapter's output is scaled by alpha / rank; by default twice the rank

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


@dataclass
class Optim:
    lr: float = 5e-5  # the peak learning rate
    final_lr_share: float = 0.1  # the share of the peak at which the cosine ends
    warmup_share: float = 0.01  # the share of the run that warms up
    beta1: float = 0.9  # AdamW's decay of the mean gradient
    beta2: float = 0.95  # AdamW's decay of the mean square
    weight_decay: float = 0.01  # applies to matrices; norms and biases have none
    max_grad_norm: float = 1.0  # gradients are clipped to it


@dataclass
class Engine:
    zero_stage: int = 1  # 1, 2 or 3
    precision: Precision = Precision.bf16  # bf16 or fp32; the optimizer's state is always fp32
    compile: bool = True  # fuse the element-wise work with torch.compile
    recompute_layers: int | None = None  # layers redone in backward; by default the fewest that should fit
    sequence_parallel: int = 1  # ranks that share each pack
    offload_optimizer: bool = False  # keep the optimizer's state in host memory


@dataclass
class Checkpoint:
    every_steps: int | None = None  # save after each multiple of it
    every_minutes: float | None = 30.0  # save when this long has passed since the last save
    keep: int = 3  # older checkpoints are deleted


@dataclass
class Validation:
    every_steps: int = 500  # validate after each multiple of it, and after the last step
    samples: int = 2000  # the most held-out samples of each source, and questions of each task
    tasks: list[str] = field(default_factory=list)  # task files to answer and score, as `eval` does
    max_new_tokens: int = MAX_ANSWER_TOKENS  # in an answer to a task's question


@dataclass
class Wandb:
    mode: WandbMode = WandbMode.offline  # online, offline or disabled; online with no key stays offline
    project: str = "neo_train"  # where the run is filed


@dataclass
class Run:
    dir: str = "???"  # holds one folder a stage
    seed: int = 0  # decides the data order and new weights
    time_limit_minutes: float | None = None  # save and exit before this much time has passed
    stall_timeout_s: float = 1800.0  # a batch or save that takes longer ends the job, with stacks
    accept_changes: bool = False  # resume although settings or data differ from the checkpoint's
    profile_steps: list[int] = field(default_factory=list)  # write a trace of each of these steps


@dataclass
class Config:
    init_from: str | None = None  # a NEO checkpoint to start from; it fixes the architecture and tokenizer
    stage: Stage = field(default_factory=Stage)
    model: Model = field(default_factory=Model)
    vision: Vision = field(default_factory=Vision)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    lora: Lora = field(default_factory=Lora)
    optim: Optim = field(default_factory=Optim)
    engine: Engine = field(default_factory=Engine)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    validation: Validation = field(default_factory=Validation)
    wandb: Wandb = field(default_factory=Wandb)
    run: Run = field(default_factory=Run)

    @property
    def folder(self) -> Path:
        """This stage's."""
        return Path(self.run.dir).expanduser().absolute() / self.stage.name

    @property
    def previous_final(self) -> Path | None:
        return self.folder.parent / self.stage.after / "final" if self.stage.after else None
