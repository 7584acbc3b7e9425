"""What a verification found. `--json` prints these records as they are."""

from typing import NamedTuple

from pydantic import BaseModel, computed_field


class Place(NamedTuple):
    """Both count from 0."""

    loop: int
    block: int

    @property
    def output(self) -> str:
        return f"loops.{self.loop}.blocks.{self.block}.output"

    def __str__(self) -> str:
        return f"block {self.block} of loop {self.loop}"


class Check(BaseModel, frozen=True):
    """One measured error, and the most that rounding explains."""

    subject: str
    place: Place | None = None
    error: float
    allowed: float
    detail: str
    """What was measured, and where it was worst."""

    @property
    def share(self) -> float:
        """Of what is allowed. NaN counts as infinite."""
        if self.error == 0:
            return 0.0
        return self.error / self.allowed if self.error > 0 and self.allowed > 0 else float("inf")

    def faults(self) -> list["Fault"]:
        numbers = f"is {self.error:.3g}, and {self.allowed:.3g} is allowed"
        message = f"{self.subject}: {self.detail} {numbers}"
        return [] if self.share <= 1 else [Fault(message=message, place=self.place)]


class Fault(BaseModel, frozen=True):
    message: str
    place: Place | None = None


class Window(BaseModel, frozen=True):
    length: int
    blocks: int
    """How many blocks have it, counted through the loops."""
    passed: bool
    """Whether the prompt was longer."""
    resolved: int
    """In how many of them a window off by one would have stood out from the noise."""


class Coverage(BaseModel, frozen=True):
    prompt_tokens: int
    text_tokens: int
    """How many of the prompt's tokens are text. The rest are seeded ids."""
    cached_steps: int
    windows: list[Window]
    rope_switch: int | None = None
    """With LongRoPE, a run has the frequencies of only one side of this length."""


class Difference(BaseModel, frozen=True):
    """Where greedy text parts. Step 0 is the first token after the prompt."""

    step: int
    export_token: int
    source_token: int


class Quality(BaseModel, frozen=True):
    """The export against the source, end to end. It includes what the precision loses."""

    largest_logit_error: float
    mean_kl: float
    largest_kl: float
    top1_agreement: float
    first_greedy_difference: Difference | None
    source_perplexity: float
    export_perplexity: float


class Report(BaseModel, frozen=True):
    faults: list[Fault]
    notes: list[str] = []
    """Differences that fail nothing."""
    damaged_files: list[str] = []
    """How the graph and the weights differ from what was written."""
    weights: list[Check] = []
    arithmetic: list[Check] = []
    coverage: Coverage | None = None
    quality: Quality | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not self.faults

    @property
    def first_wrong(self) -> Place | None:
        return min((fault.place for fault in self.faults if fault.place), default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def first_wrong_block(self) -> int | None:
        return self.first_wrong.block if self.first_wrong else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def first_wrong_loop(self) -> int | None:
        return self.first_wrong.loop if self.first_wrong else None
