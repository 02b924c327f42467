"""`compare.json`: what makes a sweep's folder a comparison's."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..config.schema import WARMUP_KEYS
from ..errors import UserError
from ..files import write_text
from .folder import RunFolder
from .records import FORMAT_VERSION
from .trials import AXES

_FILE = "compare.json"


@dataclass(frozen=True)
class Comparison:
    """Trials of `tuning_seed` choose each arm's settings, and those of all other seeds score them."""

    tuning_seed: int
    varied: list[str]  # the keys that tell the arms apart
    tuned: str | None = None  # the key that is tuned besides the learning rate
    margin: float | None = None  # of equivalence, in loss; None for the default
    baseline: str | None = None
    names: dict[str, str] = field(default_factory=dict)
    first_lr: float | None = None  # the config's, at which the ladders start

    def tuning_differences(self, now: "Comparison") -> list[str]:
        """Returns what keeps this one's tuning trials from being the other's."""
        then_and_now = {
            "seed": (self.tuning_seed, now.tuning_seed),
            "optim.lr": (self.first_lr, now.first_lr),
            "--vary": (", ".join(self.varied), ", ".join(now.varied)),
            "--tune": (self.tuned or "none", now.tuned or "none"),
        }
        return [f"{name}: {old} then, {new} now" for name, (old, new) in then_and_now.items() if old != new]

    @property
    def axes(self) -> tuple[str, ...]:
        """The keys in which the trials of one arm differ."""
        varies_warmup = any(key in WARMUP_KEYS for key in self.varied)
        own = [key for key in AXES if not (varies_warmup and key in WARMUP_KEYS)]
        return (*own, *([self.tuned] if self.tuned else []))

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / _FILE, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Comparison | None":
        if not (folder / _FILE).is_file():
            return None
        content = RunFolder(folder).read_json(folder / _FILE)
        content.pop("format_version", None)
        try:
            return cls(**content)
        except TypeError:
            raise UserError(f"{folder / _FILE} is not a comparison's record.") from None
