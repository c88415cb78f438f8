"""How large a prompt is in the served model's tokens, and how large it may be."""

from dataclasses import dataclass

from pinfold.backends.faults import Overflow
from pinfold.backends.models import Model
from pinfold.core.events import Event
from pinfold.core.snapshot import Gauge
from pinfold.gateway.turn.setup import TurnSetup

_TELLING = 500  # in a smaller prompt the template's own tokens distort the ratio
_LEAST_REPLY = 256
_CUT = 0.6  # a backend that reports less than this share of a large estimate may have dropped messages


@dataclass
class PromptSizes:
    model: Model
    window: int
    reply_tokens: int
    """The room for a reply that the profile asks for."""
    output_limit: int | None
    ceiling: int | None
    scale: float
    """The model's tokens for one of ours, before this branch has shown its own."""
    gauge: Gauge | None
    uncountable: bool = False
    """Whether the backend was asked for a count in this turn, and gave none."""
    protected: int = 0
    """The protected tier, by our count."""
    overflows: int = 0

    @classmethod
    def of(cls, setup: TurnSetup) -> "PromptSizes":
        request, profile, origin = setup.request, setup.profile, setup.origin
        same_prompt = setup.applies and not setup.carried.events and origin.model == setup.model_name
        return cls(
            setup.model,
            window=min(setup.window, setup.cache.limits.get((setup.model.name, "window"), setup.window)),
            reply_tokens=profile.reply_tokens,
            output_limit=request.chat.output_limit,
            ceiling=min(filter(None, [request.budget, profile.budget]), default=None),
            scale=origin.scale or setup.model.scale,
            gauge=setup.base.snapshot.gauge if same_prompt else None,
        )

    @property
    def ratio(self) -> float:
        gauge = self.gauge
        return gauge.size / gauge.counted if gauge and gauge.counted >= _TELLING else self.scale

    @property
    def reply_room(self) -> int:
        """The most that is folded for. A large protected tier may squeeze it, but not to nothing."""
        wanted = min(self.output_limit or self.window, self.reply_tokens, self.window // 4)
        spare = (self.window - round(self.protected * self.ratio)) // 2
        return min(wanted, max(spare, min(_LEAST_REPLY, self.window // 8)))

    @property
    def limit(self) -> int:
        margin = 8 + self.window // 500  # counters leave out fields that a few templates render
        return min(self.window - self.reply_room - margin, self.ceiling or self.window)

    @property
    def caution(self) -> float:
        """How much of an estimate's doubt to allow for. Most where a prompt that is too long would be cut silently."""
        if self.model.dialect.cuts_silently:
            return 0.5
        return 0.25 if self.uncountable or not self.model.may_count else 0

    @property
    def size(self) -> int:
        return self.gauge.size + round(self.gauge.doubt * self.caution) if self.gauge else 0

    def observe(self, reported: int | None) -> Event | None:
        """Takes in the size that the backend reported. Returns a warning if that suggests a silent cut."""
        if not (self.gauge and reported):
            return None
        if self.gauge.size > 1000 and reported < self.gauge.counted * _CUT:
            reason = "the backend reports far fewer tokens than were sent; check the window"
            return Event("reply.undercounted", "gateway", reason, (), self.gauge.size, reported)
        self.model.learn_scale(self.gauge.counted, reported)
        self.settle(reported)
        return None

    def project(self, counted: int, *, edited: bool) -> None:
        """The last known size, plus an estimate for what is new. An edit makes all of it an estimate."""
        gauge = self.gauge
        if gauge is None or edited:
            size = round(counted * self.ratio)
            self.gauge = Gauge(counted, size, size // 2 + 32)
        elif counted != gauge.counted:
            added = round((counted - gauge.counted) * max(self.scale, self.ratio))
            self.gauge = Gauge(counted, max(gauge.size + added, 1), gauge.doubt + abs(added) * 2 // 3 + 8)

    @property
    def in_doubt(self) -> bool:
        """Whether the estimate is too close to a limit to act on. Past an overflow the counter has proved wrong."""
        limits = [self.limit, *([self.window - self.output_limit] if self.output_limit else [])]
        gauge = self.gauge
        return not self.overflows and any(gauge and abs(gauge.size - limit) < gauge.doubt for limit in limits)

    def counted_by_backend(self, size: int | None) -> None:
        self.uncountable = size is None
        if size:
            self.settle(size)

    def settle(self, size: int) -> None:
        if self.gauge:
            self.gauge = Gauge(self.gauge.counted, size, 0)

    def spare(self) -> int:
        """How many more tokens fit, by our count. Negative if the prompt is too large."""
        size = self.gauge.size if self.gauge else 0
        # Text that is about to leave the prompt takes its share of the doubt along.
        doubt = (self.size - size) * min(1, self.limit / max(size, 1))
        return int((self.limit - size - doubt) // self.ratio)

    def clamped(self) -> int | None:
        """The output limit to send instead of the client's, if that cannot fit."""
        if not self.gauge or not self.output_limit or self.size + self.output_limit <= self.window:
            return None
        return min(max(self.window - self.gauge.size - self.gauge.doubt - 8, self.reply_room), self.output_limit)

    def refused(self, overflow: Overflow, counted_by_backend: int | None) -> None:
        """Raises the size to what the refusal proves, and further each time, so that the next try is smaller."""
        asked = self.clamped() or self.output_limit or 0
        self.window = min(self.window, overflow.window or self.window)
        self.overflows += 1
        proven = self.window - asked + 1
        exact = overflow.prompt_tokens or counted_by_backend or 0
        if exact >= proven and self.overflows == 1:
            self.settle(exact + exact // 20)
        else:
            self.settle(round(max(self.size, proven, exact) * (1 + 0.15 * self.overflows)) + 32)

    def scaled(self, counted: int) -> int:
        """The size that a prompt would have had, by our count of it."""
        return max(round(self.gauge.size + (counted - self.gauge.counted) * self.ratio), 0) if self.gauge else 0
