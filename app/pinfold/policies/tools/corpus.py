"""What a branch's model may search."""

from collections.abc import Collection

from pinfold.core.context import Context

LOOK_UPS = frozenset({"searchContext", "readChunk", "readMultiChunks", "readNote", "readMemory"})


def searchable(context: Context, client_tools: Collection[str]) -> list[int]:
    """Every message but the model's own look-ups, which would only find themselves and copies."""
    numbers, looking = [], False
    for number, message in enumerate(context.transcript):
        if message.role != "tool":
            # By name as well, since a trim leaves the hidden rounds before it unmarked.
            names = {call.name for call in message.calls if number in context.hidden or call.name not in client_tools}
            looking = not names.isdisjoint(LOOK_UPS)
        if not looking and not context.is_own(number):
            numbers.append(number)
    return numbers
