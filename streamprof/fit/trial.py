"""What the command asks of the worker, and what a dry run tells it."""

import os

from msgspec import Struct
from msgspec.structs import asdict

from streamprof.base.errors import StreamprofError
from streamprof.fit.gpu_specs import GpuSpec
from streamprof.predict.capacity import judge
from streamprof.snapshot.capacity import Need, Verdict
from streamprof.snapshot.fit import Guess

AT_ONCE = 4 if (os.cpu_count() or 1) >= 4 else 2  # even, so that a job's two ranks run together
MAX_CARDS = 127  # PyTorch keeps a device's index in one byte
LOCAL_RANK = "${streamprof:local_rank}"  # in an argument, stands for that of each rank
# Slow to import, and the same for every run.
LIBRARIES = (
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "lightning",
    "pytorch_lightning",
    "trl",
    "bitsandbytes",
    "torchao",
    "liger_kernel",
    "diffusers",
    "deepspeed",
)
LOG_NOTE = "This is a dry run on a model of the device: its times mean nothing."


def card_name(index: int) -> str:
    return f"cuda:{index}"


class CardUse(Struct):
    """What is taken of one card."""

    peak_bytes: int = 0
    peak_reserved_bytes: int = 0
    retries: int = 0
    needed_bytes: int = 0  # about the least room in which it would run
    ran_out: bool = False
    processes: int = 1  # each with a context
    allowed: int | None = None  # to be reserved, by a limit that the script sets itself


class Launch(Struct):
    """What to run, and the machine that it sees."""

    target: str
    is_module: bool = False
    entry: str | None = None  # `module:function`, for a package's command
    variables: dict[str, str] = {}
    ranks: int | None = None  # over all machines; None without a launcher
    machines: int = 1
    cards: int | None = None  # in one machine, if the user has said

    @property
    def local_ranks(self) -> int:
        return (self.ranks or 1) // self.machines


class Handover(Struct):
    """The command that a launcher was about to start, and the variables that it had set."""

    command: list[str]
    variables: dict[str, str]
    ranks: int  # 0 for a plain process
    machines: int


class Setup(Struct, kw_only=True):
    """What all the runs of one command share. Without a card, the CUDA rules are off."""

    target: str
    is_module: bool = False
    card: GpuSpec | None
    capacity: int | None = None
    context: int = 0
    ranks: int = 1
    cards: int | None = None  # in the machine, if the user has said
    steps: int | None = None
    ends_when_full: bool = False  # where it only matters whether it fits
    network: bool = False
    unprotected: bool = False
    imports: tuple[str, ...] = ()  # that every trial will need

    @property
    def room(self) -> int | None:
        """What the allocator may reserve."""
        return None if self.capacity is None else max(self.capacity - self.context, 0)

    def launch(self) -> Launch:
        ranks = self.ranks if self.ranks > 1 else None
        return Launch(self.target, self.is_module, ranks=ranks, cards=self.cards)

    def verdict(self, peak: int, reserved: int) -> Verdict | None:
        return self.verdict_on(CardUse(peak, reserved))

    def verdict_on(self, use: CardUse) -> Verdict | None:
        """The allocator was held to its room, so it went past that only with an empty cache."""
        if self.capacity is None:
            return None
        reserved, context = use.peak_reserved_bytes, use.processes * self.context
        limit = self.capacity if use.allowed is None else min(self.capacity, use.allowed + context)
        return judge(Need(use.peak_bytes, reserved, reserved, context), limit)


class Trial(Struct):
    """One run. Only with a log is it recorded, and only with `shown` is its output."""

    arguments: list[str]
    changes: tuple[str, ...] = ()
    log: str | None = None
    shown: bool = False
    setup: Setup | None = None  # another script, card or number of ranks than the worker's
    launch: Launch | None = None  # by default, that of the setup
    rank: int = 0
    taken: dict[int, int] = {}  # of each card, by other ranks


class Outcome(CardUse):
    """Its own figures are those of the fullest card."""

    cards: dict[int, CardUse] = {}
    last_growth: int = 0  # of the peak, in the last of the steps that it was allowed
    was_stopped: bool = False  # before its own end
    cut_short: bool = False  # it was stopped while its memory might still grow
    is_ahead: bool = False  # it has skipped something, which may be why it fails
    has_optimizer: bool = False
    replays_steps: bool = False  # from a CUDA graph, so that the log does not have them
    steps: int = 0
    ranks: int = 1
    guesses: list[Guess] = []
    notes: list[str] = []
    not_modelled: list[str] = []
    discarded: list[str] = []  # paths
    requests: list[str] = []  # to the Hub, that were held back
    changes: dict[str, str] = {}  # those that apply to this script, each with its line of code
    spawned: int = 1  # ranks that the script would have started itself
    handover: Handover | None = None
    left_out: str | None = None  # a notebook's command that starts another script
    offloaded: dict[str, int] = {}  # bytes of weights, on "cpu" and on "disk"
    error: str | None = None
    line: str | None = None  # the user's, at which it failed
    traceback: str = ""
    result: str = ""  # of a script of our own
    lacks_a_name: bool = False  # in PyTorch or a library, so no other trial can do better

    def set_cards(self, cards: dict[int, CardUse]) -> None:
        self.cards = cards
        uses = list(cards.values()) or [CardUse()]
        fullest = max(uses, key=lambda use: (use.ran_out, use.peak_reserved_bytes, use.peak_bytes))
        for name, value in asdict(fullest).items():
            setattr(self, name, value)
        self.needed_bytes = max(use.needed_bytes for use in uses)


class ScriptError(StreamprofError):
    """The dry run failed. `traceback` is the script's, if it raised an exception."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.error)
        self.traceback, self.line = outcome.traceback, outcome.line
