"""Prices a turn's calls, and estimates what other prompts would have cost in their place.

An estimate is of one call whose prompt has a cache of its own. Where this turn's call cannot show whether that cache
would have been hit, it is taken to be, so the doubt counts against the gateway.
"""

import math
import time
import zlib
from collections.abc import Sequence
from itertools import takewhile
from operator import add
from typing import Any

from pinfold.core.prices import Tariff, Tokens
from pinfold.core.snapshot import CacheState
from pinfold.engine.turn import TurnCompiler
from pinfold.store.commit import TurnRow
from pinfold.wire.chat.reply import Reply, Usage

_BYTES_PER_TOKEN = 4
_CALL_TOKENS = 12  # of the markup that a model writes around a tool call
_HIT = 0.5  # of the last prompt. Caches work in blocks and stop at breakpoints, so a hit is seldom all of it.


class Meter:
    """Fills in the columns of a turn's row that hold tokens and money."""

    def __init__(self, compiler: TurnCompiler, model_name: bytes, row: TurnRow) -> None:
        inputs = compiler.inputs
        self._inputs, self._branch, self._sizes, self._row = inputs, compiler.branch, compiler.sizes, row
        self._before = before = inputs.parent.branch.cache
        chat = inputs.chat
        self._frame = zlib.crc32(b"".join([model_name, chat.tools.raw, *(m.raw for m in chat.system)]))
        self._same_frame = before is not None and before.frame == self._frame
        self._cache_seen = before is not None and before.seen and inputs.parent.same_model
        self._expired = inputs.terms.cache_expired
        self._added = 0
        self._metered_rounds = 0

    def sending(self) -> None:
        """Notes how much the next prompt, or under `observe` the planned one, holds beside the view."""
        sizes = self._sizes
        counted = sizes.planned or (sizes.gauge.counted if sizes.gauge else 0)
        self._added = counted - self._branch.context.size

    def cache_state(self) -> CacheState:
        return CacheState(math.ceil(time.time()), self._frame, self._added, self._cache_seen)

    def round_ended(self, reply: Reply) -> Tokens:
        """Charges a round that the backend accepted, whether or not its reply was finished."""
        row, tariff = self._row, self._inputs.terms.tariff
        tokens = _reported(reply) or self._estimated(reply)
        self._cache_seen = self._cache_seen or bool(tokens.cached or tokens.written)
        self._charge(tokens, tariff)
        if not self._metered_rounds:
            row.unedited_prompt, row.unedited_cached, row.unedited_written, _ = self._unedited(tokens)
            if self._sizes.planned:
                planned = self._planned(tokens)
                note = self._planned_note(tokens)
                row.planned_prompt, row.planned_cached, row.planned_written, _ = map(add, planned, note)
                row.planned_note = note.output
                row.bill_planned = tariff.charge(planned) + tariff.charge(note) if tariff else None
        self._metered_rounds += 1
        row.unedited_completion = tokens.output  # hidden rounds would not have happened, so the last reply stands
        unedited = Tokens(row.unedited_prompt, row.unedited_cached, row.unedited_written, tokens.output)
        row.bill_unedited = tariff.charge(unedited) if tariff else None
        return tokens

    def side_call_ended(self, body_bytes: int, reply: Reply, tariff: Tariff | None) -> Tokens:
        tokens = _reported(reply)
        if not tokens:
            self._row.unmetered_calls += 1
            tokens = Tokens(body_bytes // _BYTES_PER_TOKEN, output=_output_estimate(reply))
        self._charge(tokens, tariff)
        return tokens

    def _charge(self, tokens: Tokens, tariff: Tariff | None) -> None:
        row = self._row
        row.cost_prompt += tokens.prompt
        row.cost_cached += tokens.cached
        row.cost_written += tokens.written
        row.cost_completion += tokens.output
        if not self._inputs.terms.tariff:
            return  # a report prices such a turn from its tokens, if its model has been given a price by then
        if tariff:
            row.bill = (row.bill or 0) + tariff.charge(tokens)
        else:
            row.unpriced_calls += 1

    def _estimated(self, reply: Reply) -> Tokens:
        """For a round without usage: the client left, or the backend reports none."""
        self._row.unmetered_calls += 1
        prompt, tariff = self._row.tokens_sent or 0, self._inputs.terms.tariff
        has_cache = self._cache_seen or (tariff is not None and tariff.base.hit < tariff.base.input)
        cached = 0
        if has_cache and self._same_frame and not self._expired:
            cached = self._cached(prompt, self._new_in_view() if self._inputs.applies else self._new_in_history())
        return Tokens(prompt, cached, 0, _output_estimate(reply))

    def _unedited(self, call: Tokens) -> Tokens:
        if self._row.tokens_received == self._row.tokens_sent:
            return call
        prompt = self._row.tokens_received
        cached = self._cached(prompt, self._new_in_history()) if self._history_would_hit(call) else 0
        return _like(call, prompt, max(cached, min(call.cached, prompt)))

    def _history_would_hit(self, call: Tokens) -> bool:
        if not self._same_frame:
            return False
        base, view = self._inputs.parent.branch, self._branch.context.view
        if base.gauge and self._same_additions() and view[: len(base.view)] == base.view:
            return call.cached >= _HIT * base.gauge.size  # this prompt extends the last, so the call itself shows it
        return self._cache_seen and not self._expired

    def _planned(self, call: Tokens) -> Tokens:
        """Under `observe` the call is the unedited one, so it shows whether there was a cache to hit."""
        prompt = self._sizes.scaled(self._sizes.planned or 0)
        if prompt == self._row.tokens_sent:
            return call
        if self._before and not self._same_additions():
            return _like(call, prompt, 0)  # tools and the registry's pins come before every message
        cached = self._cached(prompt, self._new_in_view())
        hit = self._same_frame and call.cached >= _HIT * self._cached(call.prompt, self._new_in_history())
        return _like(call, prompt, cached if hit else min(cached, call.cached))

    def _planned_note(self, call: Tokens) -> Tokens:
        """The call for the note of a planned fold. It extends the last planned prompt."""
        note, ratio = self._branch.assumed_note, self._sizes.ratio
        if not (note and self._before):
            return Tokens()
        view = sum(map(self._branch.context.tokens, self._inputs.parent.branch.view))
        last = round((self._before.added + view) * ratio)
        cached = last if call.cached >= _HIT * self._cached(call.prompt, self._new_in_history()) > 0 else 0
        return _like(call, last + note.request, cached)._replace(output=round(note.note * ratio))

    def _same_additions(self) -> bool:
        same_pins = self._inputs.parent.branch.registry == self._inputs.pins.registry
        return self._before is not None and self._before.added == self._added and same_pins

    def _cached(self, prompt: int, new_by_our_count: int) -> int:
        return max(prompt - round(new_by_our_count * self._sizes.ratio), 0)

    def _new_in_history(self) -> int:
        """The size of the client's messages past those that its last request began with."""
        carried = self._inputs.carried
        new = _past_shared_start(self._inputs.parent.branch.history, carried.history)
        return sum(carried.transcript[number].tokens for number in new)

    def _new_in_view(self) -> int:
        context = self._branch.context
        return sum(map(context.tokens, _past_shared_start(self._inputs.parent.branch.view, context.view)))


def _past_shared_start(before: Sequence[Any], now: Sequence[Any]) -> Sequence[Any]:
    if now[: len(before)] == before:
        return now[len(before) :]
    return now[sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(before, now, strict=False))) :]


def _reported(reply: Reply) -> Tokens | None:
    usage = Usage.of(reply.completion.get("usage"))
    if not usage.prompt:
        return None
    cached = min(usage.cached, usage.prompt)
    return Tokens(usage.prompt, cached, min(usage.cache_written, usage.prompt - cached), usage.output)


def _output_estimate(reply: Reply) -> int:
    if not reply.completion.get("choices"):
        return 0
    calls = sum(len(call.name) + len(call.arguments) for call in reply.calls)
    return (len(reply.text) + len(reply.reasoning) + calls) // _BYTES_PER_TOKEN + _CALL_TOKENS * len(reply.calls)


def _like(call: Tokens, prompt: int, cached: int) -> Tokens:
    """Another prompt, with the call's reply and the same share of its misses written to the cache."""
    missed = call.prompt - call.cached
    written = (prompt - cached) * call.written // missed if missed else 0
    return Tokens(prompt, cached, written, call.output)
