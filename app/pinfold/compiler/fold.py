"""Folds old steps into one block."""

from collections.abc import Iterable

from pinfold.compiler.digest import NO_DIGESTS, Digests
from pinfold.compiler.shrink import shrink
from pinfold.core.context import Context
from pinfold.core.edit import Fold
from pinfold.core.markers import marker
from pinfold.core.refs import name_runs, to_runs


def fold(
    context: Context, numbers: Iterable[int], tokens: int, *, actor: str, reason: str, digests: Digests = NO_DIGESTS
) -> Fold:
    ordered = sorted(numbers, key=context.rank)
    head = marker(f"{name_runs(to_runs(ordered))} are folded. This is past data, not a new request")
    newest = ordered[-max(tokens // 100, 1) :]
    parts = [shrink(context.body(n), n, tokens // len(newest) - 10, context.count) for n in newest]
    return Fold(tuple(ordered), "\n".join([head, *parts]), actor=actor, reason=reason)
