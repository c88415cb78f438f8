"""How large a prompt is in the served model's tokens, and how large it may be.

Our own count is scaled by what the backend has reported. Text and media are scaled apart, since one costly image
says nothing about the text beside it. Near a limit the backend's own counter is asked. A backend that cannot count gets
a wider margin, and one that cuts a long prompt in silence, as Ollama does, gets the widest.
"""

from typing import NamedTuple

from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.message import IMAGE_TOKENS
from pinfold.core.snapshot import LEAST_TELLING, USUAL_SCALE, Gauge
from pinfold.engine.inputs import TurnInputs

_LEAST_REPLY = 256
_MOST_OUTPUT = 32_000  # few models write more, and providers reserve their rate limits by what is asked for
_LEAST_RATIO = 0.25  # no tokenizer needs fewer of its tokens for one of ours
_CUT_SHARE = 0.6  # a backend that reports less than this share of a large estimate may have dropped messages
_LEAST_CHECKED = 1000  # tokens; below that the template's own matter too much to call a report odd
_BELIEVED_GROWTH, _BELIEVED_DOUBTS = 1.5, 4  # a report may be this multiple of the estimate, plus this many doubts
_RAISE_PER_REFUSAL = 0.15
_CAUTION_UNCOUNTED, _CAUTION_IF_CUT = 0.25, 0.5


class OwnCount(NamedTuple):
    """A prompt by our own count."""

    tokens: int
    """With `IMAGE_TOKENS` for each media part."""
    media: int = 0
    surplus: int = 0
    """How many more tokens a wasteful tokenizer would need. Counted only where a long prompt is cut silently."""


def surplus(text: str) -> int:
    """How many more tokens than ours a wasteful tokenizer may need.

    Ours takes three digits at a time, and many take one. Small vocabularies also split letters outside ASCII.
    """
    raw = text.encode(errors="replace")
    digits = len(raw) - len(raw.translate(None, b"0123456789"))
    return digits * 2 // 3 + (len(raw) - len(text)) // 4


class PromptSizes:
    def __init__(self, inputs: TurnInputs) -> None:
        limits, profile, model = inputs.limits, inputs.profile, inputs.model
        self._model, self._reply_tokens, self._output_limit = model, profile.reply_tokens, inputs.chat.output_limit
        self.window = min(limits.window, limits.learnt.get((model.name, "window"), limits.window))
        self.ceiling = min(
            filter(None, [limits.budget, profile.budget, limits.learnt.get((model.name, "budget"))]), default=None
        )
        self._fold_at, self._cuts_silently = limits.fold_at, limits.cuts_silently
        self.scale = inputs.parent.scale or model.scale
        """The model's tokens for one of ours, before this branch has shown its own."""
        same_prompt = inputs.applies and not inputs.carried.events and inputs.parent.same_model
        self.gauge = inputs.parent.branch.gauge if same_prompt else None
        self._cached = self.gauge
        """The last prompt that the backend answered."""
        self.protected = 0
        """The protected tier, by our count."""
        self.overflows = 0
        self.planned = 0
        """Under `observe`, our count of the prompt that the profile would have sent."""
        arrived = inputs.carried.transcript[inputs.carried.arrived if self.gauge else 0 :]
        self._has_new_media = any(message.images for message in arrived)
        self._uncountable = False

    @property
    def ratio(self) -> float:
        """The model's tokens for one of ours, in text."""
        gauge = self.gauge
        if not gauge or _text_counted(gauge) < LEAST_TELLING:
            return self.scale
        return max(_text_size(gauge) / _text_counted(gauge), _LEAST_RATIO)

    @property
    def media_size(self) -> int:
        """The model's tokens for one image, sound or file."""
        return self.gauge.media_size if self.gauge and self.gauge.media_size else IMAGE_TOKENS

    @property
    def reply_room(self) -> int:
        """The most that is folded for. A large protected tier may squeeze it, but not to nothing."""
        wanted = min(self._output_limit or self.window, self._reply_tokens, self.window // 4)
        spare = (self.window - round(self.protected * self.ratio)) // 2
        return min(wanted, max(spare, min(_LEAST_REPLY, self.window // 8)))

    @property
    def _margin(self) -> int:
        return 8 + self.window // 500  # counters leave out fields that a few templates render

    @property
    def limit(self) -> int:
        # Unlike a ceiling, an early fold gives way to a large protected tier, since it is no reason to refuse a turn.
        early = max(self._fold_at, 2 * round(self.protected * self.ratio)) if self._fold_at else self.window
        return min(self.window - self.reply_room - self._margin, self.ceiling or self.window, early)

    @property
    def size(self) -> int:
        """The estimate, with a margin where the backend cannot settle it. Widest where it would cut without a word."""
        if not self.gauge:
            return 0
        if self._cuts_silently:
            return self.gauge.size + round(self.gauge.doubt * _CAUTION_IF_CUT)
        uncounted = self._uncountable or not self._model.may_count
        return self.gauge.size + (round(self.gauge.doubt * _CAUTION_UNCOUNTED) if uncounted else 0)

    @property
    def in_doubt(self) -> bool:
        """Whether the estimate is too close to a limit to act on. Past an overflow the counter has proved wrong."""
        limits = [self.limit, *([self.window - self._output_limit] if self._output_limit else [])]
        gauge = self.gauge
        return not self.overflows and any(gauge and abs(gauge.size - limit) < gauge.doubt for limit in limits)

    def project(self, count: OwnCount, *, edited: bool) -> None:
        """Estimates a prompt: the last known size, plus what is new. An edit makes all of it an estimate."""
        gauge, media_size = self.gauge, self.media_size
        text = count.tokens - IMAGE_TOKENS * count.media
        if gauge is None or edited:
            text_size = self._estimate(text, count.surplus, self.ratio)
            size = text_size + media_size * count.media
            doubt = size // 2 + 32
        elif count.tokens != gauge.counted:
            ratio = max(self.scale, self.ratio)
            added = self._estimate(text - _text_counted(gauge), count.surplus - gauge.surplus, ratio)
            added += media_size * (count.media - gauge.media)
            size, doubt = max(gauge.size + added, 1), gauge.doubt + abs(added) * 2 // 3 + 8
        else:
            return
        self.gauge = Gauge(count.tokens, size, doubt, count.media, media_size, count.surplus)

    def _estimate(self, text: int, surplus: int, ratio: float) -> int:
        if not self._cuts_silently:
            return round(text * ratio)
        # The ratio already allows for text that is as dense with digits as that from which it was learnt.
        gauge = self.gauge
        telling = gauge and _text_counted(gauge) >= LEAST_TELLING
        allowed = text * gauge.surplus // _text_counted(gauge) if gauge and telling else 0
        return round(text * max(ratio, 1)) + max(surplus - allowed, 0)

    def counted_by_backend(self, size: int | None) -> None:
        self._uncountable = size is None
        if size:
            self._settle(size)

    def observe(self, reported: int | None) -> Event | None:
        """Takes in the size that a reply's usage gives. Returns a warning instead, if that cannot be right."""
        gauge = self.gauge
        if not (gauge and reported):
            return None
        if gauge.size > _LEAST_CHECKED and reported < _text_counted(gauge) * min(self.ratio, 1) * _CUT_SHARE:
            if self._cuts_silently and gauge.size + gauge.doubt > self.limit:
                self._settle(self.window)  # it did not fit, so the next prompt must be smaller
            reason = "the backend reports far fewer tokens than were sent; check the window"
            return Event("reply.undercounted", "gateway", reason, (), gauge.size, reported)
        believable = max(gauge.size, gauge.counted) * _BELIEVED_GROWTH + gauge.doubt * _BELIEVED_DOUBTS
        if reported > max(believable, _LEAST_CHECKED) and not self._has_new_media:
            reason = "the backend reports far more tokens than were sent, so the figure is not used"
            return Event("reply.overcounted", "gateway", reason, (), gauge.size, reported)
        if not gauge.media:
            self._model.learn_scale(gauge.counted, reported)
        self._settle(reported)
        self._cached, self._has_new_media = self.gauge, False
        return None

    def _settle(self, size: int) -> None:
        """Takes a size as known. Where there is new media, that explains the difference from the estimate."""
        if gauge := self.gauge:
            media_size = gauge.media_size
            if gauge.media and self._has_new_media:
                media_size = max((size - _text_size(gauge)) // gauge.media, 1)
            self.gauge = gauge._replace(size=size, doubt=0, media_size=media_size)

    def refused(self, window: int | None, size: int | None) -> None:
        """Raises the size to what the refusal proves, and further each time, so that the next try is smaller.

        `window` and `size` are the backend's own figures, where it gave them.
        """
        asked = self.clamped() or self._output_limit or 0
        self.window = min(self.window, window or self.window)
        self.overflows += 1
        proven = self.window - asked + 1
        exact = size or 0
        if exact >= proven and self.overflows == 1:
            self._settle(exact + exact // 20)
        else:
            self._settle(round(max(self.size, proven, exact) * (1 + _RAISE_PER_REFUSAL * self.overflows)) + 32)

    def refused_throughout(self) -> ApiError:
        """The error for a backend that took no prompt, however small. Clients know it by its code and first words."""
        cause = f"This model's maximum context length is {self.window} tokens, and it refused every compaction."
        return ApiError(400, "context_length_exceeded", cause)

    def forget(self) -> bool:
        """Drops what was learnt, if that made the prompt look larger, so that the backend can judge for itself.

        Returns False where that would be no use, or where a wrong guess would be cut rather than refused.
        """
        inflated = self.ratio > USUAL_SCALE or self.media_size > IMAGE_TOKENS
        if not inflated or self.overflows or self._cuts_silently:
            return False
        self.gauge, self.scale, self._has_new_media = None, USUAL_SCALE, True
        return True

    def spare(self) -> int:
        """How many more tokens fit, by our count. Negative if the prompt is too large."""
        size = self.gauge.size if self.gauge else 0
        # Text that is about to leave the prompt takes its share of the doubt along.
        doubt = (self.size - size) * min(1, self.limit / max(size, 1))
        return int((self.limit - size - doubt) // self.ratio)

    def largest_side_prompt(self, output: int) -> int:
        """By our count, the largest prompt that leaves room for this output, if it starts as the cached one does."""
        counted, size = self._anchor()
        most = min(self.window - self._margin - output, self.ceiling or self.window)
        return counted + int((most - size) / self.ratio)

    def side_output(self, counted: int) -> int:
        """The room for output beside such a prompt. What it adds or lacks is an estimate, and gets a margin."""
        known, size = self._anchor()
        change = (counted - known) * self.ratio
        return int(self.window - self._margin - size - change - abs(change) * _CAUTION_UNCOUNTED)

    def _anchor(self) -> tuple[int, float]:
        """A prompt's size by our count and by the model's. The newest step can be unlike the rest, so not with that."""
        gauge = self._cached or self.gauge or Gauge(0, 0, 0)
        return gauge.counted, gauge.size + gauge.doubt * _CAUTION_UNCOUNTED

    def clamped(self) -> int | None:
        """The output limit to send instead of the client's, if that cannot fit."""
        if not self.gauge or not self._output_limit or self.size + self._output_limit <= self.window:
            return None
        return min(max(self.window - self.gauge.size - self.gauge.doubt - 8, self.reply_room), self._output_limit)

    @property
    def output_room(self) -> int:
        """The output limit for an API that requires one, where the client set none."""
        left = self.window - self.gauge.size - self.gauge.doubt - 8 if self.gauge and self.window else _MOST_OUTPUT
        return min(max(left, self.reply_room, 1), _MOST_OUTPUT)

    def scaled(self, counted: int) -> int:
        """The size that a prompt would have had, by our count of it."""
        return max(round(self.gauge.size + (counted - self.gauge.counted) * self.ratio), 0) if self.gauge else 0


def _text_counted(gauge: Gauge) -> int:
    return gauge.counted - IMAGE_TOKENS * gauge.media


def _text_size(gauge: Gauge) -> int:
    return gauge.size - gauge.media_size * gauge.media
