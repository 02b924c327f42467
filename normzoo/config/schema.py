"""Every config key, with its type, default and meaning. docs/config.md is generated from this."""

from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from ..errors import OptionError
from ..models.design import ARGUMENT_OPTIONS
from ..names import OFF_WORDS, ON_WORDS, as_switch
from .values import (
    AUTO,
    LISTED,
    OFF,
    UNSET,
    Count,
    Decay,
    FolderOrHubName,
    Fraction,
    NonNegative,
    PathText,
    Positive,
    Switch,
    Whole,
    as_number,
    is_null,
    one_of,
)

# The keys that hold a plug-in's arguments. Each argument is a key of its own, such as `model.norm_args.alpha_init`.
ARGUMENT_KEYS = (*(f"model.{option}" for option in ARGUMENT_OPTIONS), "optim.args")
# These hold such a mapping for each of some names, as in `train.callbacks.qk-clip.tau`.
GROUPS, CALLBACKS = TABLE_KEYS = ("optim.groups", "train.callbacks")
LAST_FORK = 0.75  # of the run
LENGTH_KEYS = ("train.epochs", "train.steps")
WARMUP_KEYS = ("optim.warmup_steps", "optim.warmup_epochs", "optim.warmup_fraction")
# Giving one key of a group replaces whichever was inherited.
ALTERNATIVES = (
    LENGTH_KEYS,
    WARMUP_KEYS,
    ("data.train_size", "data.per_class"),
    ("data.holdout", "data.val_split"),
)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ModelConfig(Section):
    model_config = ConfigDict(extra="allow")

    name: Annotated[str | None, UNSET] = None
    """A name for `timm.create_model`. It may be left out when `pretrained` is a run folder."""
    pretrained: bool | PathText = False
    """`true` for the name's published weights, or the path of a run folder, model folder or weights file."""
    img_size: Annotated[Annotated[Count, Field(le=16384)] | None, AUTO] = None
    """The side of the square image, in pixels. Auto: the data set's own size if it has one, else the model's."""

    @field_validator("pretrained", mode="before")
    @classmethod
    def _switch_or_path(cls, value: Any) -> Any:
        state = as_switch(value)
        return value if state is None else state

    @property
    def arguments(self) -> dict[str, Any]:
        """The other keys, which go to `timm.create_model`."""
        return dict(self.model_extra or {})


def _class_choice(value: Any) -> Any:
    if is_null(value) or value == "all":
        return None
    choice = as_number(value)
    if isinstance(choice, float) or (isinstance(choice, int) and choice < 1) or choice == []:
        raise ValueError(f"expected a count of at least 1, a list or a file, not {value!r}")
    return choice


def _name_or_off(value: Any) -> Any:
    if is_null(value) or str(value).lower() == "auto":
        return None
    return False if as_switch(value) is False else value


NameOrOff = Annotated[str | Literal[False] | None, BeforeValidator(_name_or_off)]


class DataConfig(Section):
    name: str
    """`digits`, `cifar10`, `cifar100`, `tiny-imagenet`, `imagenette`, `imagenette-320`, `imagenette-160`,
    `imagenet`, `folder`, `parquet`, `webdataset`, `arrays` or `hf:owner/name`."""
    root: Annotated[PathText | None, UNSET] = None
    """Where the data is. Default: `$NORMZOO_DATA`, else the user's cache folder."""
    download: Switch = True
    """Download a data set that is absent."""
    mirror: Annotated[str | None, UNSET] = None
    """The URL of a folder that holds the publisher's archive, to download from there."""
    classes: Annotated[int | str | list[str] | None, BeforeValidator(_class_choice)] = None
    """Keep some classes: a count, a list of names, a class-list file, or `imagenet100-cmc`."""
    class_seed: Annotated[Whole | None, OFF] = None
    """With a count in `classes`: draw them with this seed, instead of taking the first."""
    train_size: Annotated[Count | None, OFF] = None
    """Train on a class-balanced subset of this many images."""
    per_class: Annotated[Count | None, OFF] = None
    """Train on at most this many images of each class."""
    holdout: Annotated[Positive | None, OFF] = None
    """Validate on this share (below 1) or number of the training images, and leave the test set alone.
    A data set without a validation split holds out 0.1."""
    train_split: Annotated[str | None, AUTO] = None
    """The split to train on, or a folder under the data's; `.` if the data's own folders are the classes, or all its
    shards are one set. Auto: the one called `train` or the like."""
    labels: NameOrOff = None
    """For `folder`: the CSV file or list of the training images, under the data's folder or as a full path; `false`
    if the folders alone give the classes. Auto: for a flat folder, the CSV file in or beside it."""
    label_column: Annotated[str | None, AUTO] = None
    """The column of classes, in a CSV or parquet file. Auto: `label`, `class` or the like."""
    split_column: NameOrOff = None
    """The column that marks each image's split; `false` if nothing does. Auto: `split`, `is_valid` or the like."""
    val_split: Annotated[str | None, AUTO] = None
    """The split to validate on, or a folder of the same classes, under the data's or as a full path.
    Auto: the first of `val`, `valid`, `validation`, `dev` and `test`."""
    max_overlap: Fraction = 0.1
    """Stop if a larger share of the validation images are training images, of this run or of `model.pretrained`'s."""
    bit_depth: Annotated[Annotated[Count, Field(ge=8, le=16)] | None, AUTO] = None
    """The bits in use in 16- and 32-bit grey images, such as 12. Auto: 16, but a set that stays dark is an error."""
    val_size: Annotated[Count | None, OFF] = None
    """Validate on a class-balanced subset of this many images."""
    subset_seed: Whole = 0
    """Chooses the images of subsets and of the holdout. The run's `seed` never does."""
    crop_pct: Annotated[Annotated[Fraction, Field(ge=0.1)] | None, AUTO] = None
    """The central share of a validation image's short side that is kept.
    Auto: 0.875 with `augment.crop: resized`, else 1."""
    cache: Annotated[Switch | None, AUTO] = None
    """Decode image files once and keep them in memory. Auto: when they fit in 2 GiB."""
    workers: Annotated[Whole | None, AUTO] = None
    """Processes that decode and crop, for each rank. Auto: one for each thread, up to 24; none for decoded images on
    a CPU, or for those that stay on the GPU."""
    on_error: Annotated[str, one_of("stop", "skip")] = "stop"
    """For an unreadable image or a missing shard: `stop`, or `skip` and count it."""


class AugmentConfig(Section):
    crop: Annotated[str, one_of("none", "pad", "resized")] = "none"
    """`pad` shifts the image and fills with black; `resized` is the random resized crop."""
    padding: Whole = 4
    """The largest shift of `crop: pad`, in pixels."""
    min_scale: Annotated[Fraction, Field(gt=0)] = 0.08
    """The smallest share of the area that `crop: resized` takes."""
    flip: Switch = False
    """Mirror half of the images."""
    randaugment: Annotated[Annotated[NonNegative, Field(le=10)] | None, OFF] = None
    """RandAugment's magnitude, up to 10; 0 is off."""
    erasing: Annotated[Fraction | None, OFF] = None
    """The probability of filling a rectangle with noise."""
    mixup: Annotated[NonNegative | None, OFF] = None
    """Mixup's α."""
    cutmix: Annotated[NonNegative | None, OFF] = None
    """CutMix's α. With mixup on too, each image gets one of the two."""


class OptimConfig(Section):
    name: str = "adamw"
    """A name from `timm.optim.list_optimizers()`, such as `radam`, `lamb`, `sgd` or `muon`; or your own."""
    args: dict[str, Any] = {}
    """The optimiser's other arguments, as in `optim.args.ns_steps=8`."""
    lr: NonNegative = 1e-3
    """The peak learning rate."""
    min_lr: NonNegative = 0.0
    """The learning rate that the schedule decays towards."""
    schedule: str = "cosine"
    """After the warmup: `cosine`, `linear`, `constant`, `wsd`, `inverse-sqrt` or your own."""
    warmup_steps: Annotated[Whole | None, OFF] = None
    """Updates of linear warmup."""
    warmup_epochs: Annotated[Annotated[NonNegative, Field(le=1e9)] | None, OFF] = None
    """The warmup in epochs."""
    warmup_fraction: Annotated[Fraction | None, OFF] = None
    """The warmup as a share of the run."""
    weight_decay: NonNegative = 0.05
    """Not applied to biases, gates, embeddings, or any norm but the zero-centred one."""
    independent_decay: Switch = False
    """Shrink weights by `weight_decay` for each update at the peak, whatever the learning rate (try 1e-4)."""
    layer_decay: Annotated[Annotated[Fraction, Field(gt=0)] | None, OFF] = None
    """Each block's learning rate is this factor times the next block's."""
    stem_lr_factor: NonNegative = 1.0
    """The learning rate of the stem or patch embedding is this factor times the rest's; 0 freezes it."""
    head_lr_factor: NonNegative = 1.0
    """The learning rate of the output layer is this factor times the rest's; 0 freezes it."""
    groups: dict[str, dict[str, Any]] = {}
    """[Rules by parameter name](training.md#the-update): `{"*.alpha": {lr_factor: 32, weight_decay: 0.05}}`."""
    clip_grad: Annotated[NonNegative | None, OFF] = None
    """Clip the global gradient norm to this; 0 is off."""
    agc: Annotated[NonNegative | None, OFF] = None
    """Adaptive gradient clipping: cap each row's gradient at this share of its weights' norm (try 0.01); 0 is off."""
    skip_spikes: Annotated[NonNegative | None, OFF] = None
    """Skip an update whose loss or gradient norm is this many deviations above the recent mean (try 6); 0 is off."""
    betas: Annotated[Annotated[list[Decay], LISTED] | None, AUTO] = None
    """Auto: the optimiser's own."""
    eps: Annotated[NonNegative | None, AUTO] = None
    """Auto: the optimiser's own."""
    momentum: Annotated[Decay | None, AUTO] = None
    """Auto: 0.9, for optimisers that have it."""

    @model_validator(mode="after")
    def _check_min_lr(self) -> "OptimConfig":
        if self.min_lr > self.lr:
            raise OptionError(f"min_lr={self.min_lr:g} is above lr={self.lr:g}", "min_lr", "lr")
        if self.min_lr and self.schedule.lower() == "constant":
            raise OptionError("min_lr has no effect with schedule: constant", "min_lr")
        return self


def _none_if_off(value: Any) -> Any:
    return [] if value is None or as_switch(value) is False else [value] if isinstance(value, float) else value


_PRECISION_ALIASES = {"no": "fp32", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


class TrainConfig(Section):
    epochs: Annotated[Annotated[Positive, Field(le=1e9)] | None, UNSET] = None
    """The run's length in passes over the data. An epoch's last, short batch is left out."""
    steps: Annotated[Count | None, UNSET] = None
    """The run's length in optimiser updates."""
    batch_size: Count = 128
    """Images for each update, over all processes and accumulation steps."""
    accumulation: Count = 1
    """Split each process's share of the batch into this many microbatches, to save memory.
    BatchNorm takes its statistics from one microbatch."""
    label_smoothing: Decay = 0.0
    """For the training loss only."""
    z_loss: NonNegative = 0.0
    """The weight of (logsumexp of the logits)² in the loss."""
    callbacks: dict[str, dict[str, Any]] = {}
    """[Callbacks](api.md#callbacks) with their arguments, as in `{qk-clip: {tau: 50}}`, or only their names."""
    ema: Annotated[Decay | None, OFF] = None
    """The decay of a moving average of the weights, which is then what is validated and exported."""
    precision: Annotated[str, one_of("auto", "fp32", "bf16", "fp16", aliases=_PRECISION_ALIASES)] = "auto"
    """`fp32`, `bf16` or `fp16`. Auto: bf16 where the hardware is quick at it. Validation is always fp32."""
    compile: Annotated[Switch | None, AUTO] = None
    """Compile the blocks. Auto: when the run is long enough to repay it, and there is a compiler."""
    graph: Annotated[Switch | None, AUTO] = None
    """Replay the update as [a CUDA graph](training.md#on-a-gpu). Auto: off."""
    threads: Annotated[Annotated[Count, Field(le=4096)] | None, AUTO] = None
    """CPU threads for each process. Auto: its share of the cores."""
    grad_checkpointing: Switch = False
    """Recompute each block in the backward pass, to save memory."""
    eval_every: Annotated[Count | None, AUTO] = None
    """Updates between validations; the last update always has one. Auto: an epoch, or a fifth of the run
    if that is longer."""
    checkpoint_every: Count = 1000
    """Updates between checkpoints."""
    checkpoint_minutes: Positive = 15.0
    """Also write a checkpoint when this long has passed since the last."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints stay."""
    cooldowns: Annotated[list[Annotated[Positive, Field(le=LAST_FORK)]], LISTED, BeforeValidator(_none_if_off)] = []
    """Shares of the run at which [a fork of it cools down](compare.md#trends) and is scored. The trials of a sweep or
    a comparison have `[0.25, 0.5]`, unless this is set."""

    @model_validator(mode="after")
    def _check_length(self) -> "TrainConfig":
        if (self.epochs is None) == (self.steps is None):
            raise OptionError("give the run's length, as train.epochs or as train.steps", "epochs", "steps")
        return self


class DiffusionConfig(Section):
    objective: Annotated[str, one_of("ddpm", "flow")] = "ddpm"
    """`ddpm` is DiT's noise prediction, with a learned variance if the model has one; `flow` is flow matching."""
    vae: Annotated[FolderOrHubName | None, OFF] = None
    """A diffusers `AutoencoderKL`, as `owner/name[/folder]` on the hub or as a folder: the DiT works on its latents."""
    sampler: Annotated[str, one_of("auto", "ddpm", "ddim", "euler")] = "auto"
    """`ddpm` or `ddim` for the ddpm objective, `euler` for flow. Auto: the first that fits."""
    sample_steps: Annotated[Count, Field(le=1000)] = 50
    """Model calls for each sample."""
    guidance: NonNegative = 1.5
    """Classifier-free guidance; 1 is none."""
    guidance_channels: Annotated[str, one_of("all", "first-three")] = "all"
    """`all`, or `first-three` as in the original DiT."""
    grid_per_class: Whole = 8
    """Samples of each of the first ten classes in the grid drawn at each validation; 0 draws none."""
    fid_samples: Annotated[Annotated[Count, Field(ge=10)] | None, OFF] = None
    """`eval` and `compare --test` also give [FID](diffusion.md#fid), of this many samples. Papers take 50,000."""
    fid_real: Annotated[Annotated[Count, Field(ge=10)] | None, AUTO] = None
    """FID is against a class-balanced subset of at most this many training images. Auto: all."""
    fid_weights: Annotated[PathText | None, AUTO] = None
    """A copy of torch-fidelity's Inception weights. Auto: its own download."""


class MonitorConfig(Section):
    every: Annotated[Count | None, OFF] = 100
    """Updates between probes, or `off`. Short runs, the first steps and the warmup get more."""
    sharpness: Switch = False
    """Also the Hessian's top eigenvalue at each probe. It costs tens of updates each time."""
    stop_collapsed_after: Annotated[Count | None, OFF] = None
    """Stop a run that has been no better than the prior for this many updates after its warmup.
    That gives up on a slow start, so it is off by default."""

    @model_validator(mode="after")
    def _check_sharpness(self) -> "MonitorConfig":
        if self.sharpness and not self.every:
            raise OptionError("sharpness is measured at each probe, but every is off", "sharpness", "every")
        return self


_WANDB_ALIASES = dict.fromkeys(OFF_WORDS, "disabled") | dict.fromkeys(ON_WORDS, "auto")


class LogConfig(Section):
    every: Count = 10
    """Updates between lines of `metrics.jsonl`."""
    wandb: Annotated[str, one_of("auto", "online", "offline", "disabled", aliases=_WANDB_ALIASES)] = "auto"
    """`online`, `offline` or `disabled`. Auto: `$WANDB_MODE`, else online when logged in, else offline."""
    report: Switch = True
    """Write `report.html` when the run ends."""
    project: Annotated[str | None, UNSET] = None
    """wandb's project. Default: `$WANDB_PROJECT`, else `normzoo`."""
    entity: Annotated[str | None, UNSET] = None
    """wandb's entity."""
    group: Annotated[str | None, UNSET] = None
    """wandb's group."""
    name: Annotated[str | None, UNSET] = None
    """wandb's run name. Default: the run folder's name."""
    tags: Annotated[list[str], LISTED] = []
    """wandb's tags."""


def _one_if_off(value: Any) -> Any:
    return 1 if is_null(value) or (as_switch(value) is False and value not in (0, "0")) else value


class Config(Section):
    preset: Annotated[str | None, OFF] = None
    """A method from `normzoo list presets`, one that `imports` register, or a preset file."""
    applied_preset: Annotated[str | None, OFF] = None
    """Written by normzoo: this preset is already in the other keys, so `preset` is only a label."""
    imports: Annotated[list[str], LISTED] = []
    """Modules or `.py` files to import first, which register your own norms and other plug-ins."""
    proxy: Annotated[Annotated[Positive, Field(ge=1)], BeforeValidator(_one_if_off)] = 1.0
    """Train the model at this fraction of its width, 8 for an eighth, scaled so that the other keys mean what they
    mean at full width. See [proxies.md](proxies.md)."""
    seed: Whole = 0
    """Decides the initial weights, the order of the data and all augmentation."""
    out: Annotated[PathText | None, UNSET] = None
    """The run folder. Default: a fresh folder under `runs/`."""
    model: ModelConfig = ModelConfig()
    data: DataConfig
    augment: AugmentConfig = AugmentConfig()
    optim: OptimConfig = OptimConfig()
    train: TrainConfig
    diffusion: DiffusionConfig | None = None
    monitor: MonitorConfig = MonitorConfig()
    log: LogConfig = LogConfig()

    def updated(self, section: str, **values: Any) -> "Config":
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def stored(self) -> dict[str, Any]:
        """Returns it as `config.yaml` holds it."""
        return self.model_dump(mode="json", exclude={"out"} if self.diffusion else {"out", "diffusion"})

    def flat(self) -> dict[str, Any]:
        """Returns the stored config under dotted keys."""
        flat: dict[str, Any] = {}
        for key, value in self.stored().items():
            flat |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        for key in ARGUMENT_KEYS:
            flat |= {f"{key}.{name}": value for name, value in flat.pop(key, {}).items()}
        if flat.get("model.pass_affine") is False:  # the design of those stored without the key
            del flat["model.pass_affine"]
        for key in TABLE_KEYS:
            for entry, values in flat.pop(key).items():
                flat |= {f"{key}.{entry}": True} if key == CALLBACKS else {}
                flat |= {f"{key}.{entry}.{name}": value for name, value in values.items()}
        return flat

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.stored(), sort_keys=False, allow_unicode=True)


SECTIONS: dict[str, type[Section]] = {
    "model": ModelConfig,
    "data": DataConfig,
    "augment": AugmentConfig,
    "optim": OptimConfig,
    "train": TrainConfig,
    "diffusion": DiffusionConfig,
    "monitor": MonitorConfig,
    "log": LogConfig,
}
KEYS = (
    *(key for key in Config.model_fields if key not in SECTIONS),
    *(f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields),
)
DEFAULTS: dict[str, Any] = {"proxy": 1.0} | {
    f"{name}.{key}": field.default
    for name, section in SECTIONS.items()
    for key, field in section.model_fields.items()
    if not field.is_required()
}
