"""The project that a folder belongs to, and what its own `pinfold.toml` may add to a run.

Agents run in other people's repositories. So a folder's file gives only pins and guards, which hold in that project
alone, and reach the model in the user role, as an instruction file does.
"""

import hashlib
import os
from collections.abc import Container
from pathlib import Path
from typing import Any

from pinfold.core.message import quote
from pinfold.core.pin import MAX_NAME_CHARACTERS
from pinfold.gateway.settings import CONFIG_FILE, ConfiguredPin, PinFile, Settings, read_pins, read_toml

_NOT_THE_FOLDERS = ("tenant", "project", "placement")


def root_of(folder: Path) -> Path:
    """The git root, else the nearest folder below home that has a `pinfold.toml`, else the folder itself."""
    folder, home = folder.resolve(), Path.home().resolve()
    upward = [folder, *folder.parents]
    repositories = (each for each in upward if os.path.exists(each / ".git"))
    configured = (each for each in upward if not home.is_relative_to(each) and os.path.isfile(each / CONFIG_FILE))
    return next(repositories, None) or next(configured, folder)


def name_of(folder: Path) -> str:
    """The name of a folder's project is its root's whole path, since anyone can clone into a folder called `shop`."""
    name = os.fsencode(root_of(folder)).decode(errors="backslashreplace")
    if len(name) <= MAX_NAME_CHARACTERS and name == name.strip():
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return f"{name[: MAX_NAME_CHARACTERS - len(digest) - 1]}…{digest}"


def named_by(word: str | None) -> str | None:
    """The project that a `--project` option means: that of a folder, if the word names one, or else the word itself."""
    if not word:
        return word
    if os.path.isdir(folder := os.path.expanduser(word)):
        return name_of(Path(folder))
    return name_of(Path()) if word == root_of(Path()).name else word


def file_paths(folder: Path) -> list[Path]:
    """Where the project's files may lie, from its root down to the folder."""
    folder, root = folder.resolve(), root_of(folder)
    return [each / CONFIG_FILE for each in [*reversed(folder.parents), folder] if each.is_relative_to(root)]


def read_files(folder: Path, tenant: str, trusted: Container[Path | None]) -> tuple[list[PinFile], list[str]]:
    """The pins of the project's files, and a line for each that holds more than it may.

    A file that does not exist counts as empty, so deleting one releases its pins. `trusted` files are left out.
    """
    project = name_of(folder)
    files, notes = [], []
    for path in (path for path in file_paths(folder) if path not in trusted):
        table = read_toml(path) if os.path.isfile(path) else {}
        tables = table.pop("pins", [])
        ignored = list(table) + _take_out_forbidden(tables)
        own = {"tenant": tenant, "project": project, "placement": "project"}
        pins = [pin.model_copy(update=own | {"text": quote(pin.text)}) for pin in read_pins(path, tables)]
        files.append(PinFile(path, pins, project, tenant))
        if ignored:
            notes.append(
                f"Ignored in {path}: {', '.join(dict.fromkeys(ignored))}. A project's file may only add pins and "
                f"guards. If you trust it, give --config {path}."
            )
    return files, notes


def _take_out_forbidden(tables: Any) -> list[str]:
    """Removes what would widen a pin, and settings that TOML has put into one. Returns their names."""
    strays = Settings.model_fields.keys() - ConfiguredPin.model_fields.keys()
    taken = []
    for table in tables if isinstance(tables, list) else ():
        for name in list(table) if isinstance(table, dict) else ():
            if name in _NOT_THE_FOLDERS or name in strays:
                del table[name]
                taken.append(f"{name} (below [[pins]]; move it to the top)" if name in strays else f"a pin's {name}")
    return taken
