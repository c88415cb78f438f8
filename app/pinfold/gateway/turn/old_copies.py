"""Takes replaced instruction files out of the messages that a fold leaves standing, such as the task."""

from pinfold.core.context import Context
from pinfold.core.edit import Replace
from pinfold.core.markers import marker
from pinfold.protect.find_pins import find_files
from pinfold.protect.instruction_files import InstructionFile

_NOTE = marker("an older copy of an instruction file stood here")


def drop_old_copies(before: Context, after: Context) -> list[Replace]:
    """Only along with a fold, which costs the cache anyway."""
    newest = [InstructionFile(pin.file, pin.text) for pin in after.pins if pin.file]
    if not newest or [item.covers for item in after.view if item.covers] == [i.covers for i in before.view if i.covers]:
        return []
    whole = {item.number for item in after.view if item.text is None}
    edits = []
    for number in sorted((after.standing_requests & whole) - after.fixed):
        text = masked = after.text(number)  # which hides the copies that still hold
        for old in find_files(after.transcript[number]):
            if any(file.text != old.text and file.replaces(old.path, old.text) for file in newest):
                text = text.replace(old.text, _NOTE)
        if text != masked:
            edits.append(Replace(number, text, actor="gateway", reason="the client has sent a newer copy of a file"))
    return edits
