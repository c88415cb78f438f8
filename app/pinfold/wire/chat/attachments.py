"""How much of a prompt a media part takes, in images. A PDF takes far more than one."""

import binascii
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

_IMAGES_PER_PAGE = 2  # providers show the model each page's text, and a picture of it
_BYTES_PER_PAGE = 60_000  # for a file whose pages cannot be found, as when it is encrypted
_PDF_IN_BASE64 = "JVBERi"  # "%PDF"
_PAGE = re.compile(rb"/Type\s{0,4}/Page(?![A-Za-z])")
_PACKED_OBJECTS = re.compile(rb"/ObjStm")
_STREAM = re.compile(rb"stream\r?\n")
_MOST_HEADING_BYTES = 300
# Limits on unpacking, which keep a crafted file from costing more than a real one.
_MOST_PACKS, _MOST_PACK_BYTES = 500, 100_000
_MOST_GROWTH, _MOST_UNPACKED_BYTES = 10, 2**24


def weight_in_images(part: Any) -> int:
    """For chat's `file` parts and for Anthropic's `document` blocks. Any other part counts as one image."""
    holder = part.get("file") or part.get("source")
    data = (holder.get("file_data") or holder.get("data")) if isinstance(holder, dict) else None
    start = data.find(",", 0, 200) + 1 if isinstance(data, str) else 0  # past the head of a `data:` URL
    if not isinstance(data, str) or not data.startswith(_PDF_IN_BASE64, start):
        return 1
    try:
        pdf = binascii.a2b_base64(data[start:])
    except ValueError:
        return 1
    pages = sum(len(_PAGE.findall(objects)) for objects in _objects(pdf))
    return _IMAGES_PER_PAGE * (pages or len(pdf) // _BYTES_PER_PAGE + 1)


def _objects(pdf: bytes) -> Iterator[bytes]:
    """The file itself, then the compressed streams in which newer files keep their pages."""
    yield pdf
    room = min(len(pdf) * _MOST_GROWTH, _MOST_UNPACKED_BYTES)
    for pack in islice(_PACKED_OBJECTS.finditer(pdf), _MOST_PACKS):
        if not (stream := _STREAM.search(pdf, pack.end(), pack.end() + _MOST_HEADING_BYTES)):
            continue
        with suppress(zlib.error):
            unpacked = zlib.decompressobj().decompress(pdf[stream.end() : stream.end() + _MOST_PACK_BYTES], room)
            yield unpacked
            if (room := room - len(unpacked)) <= 0:
                return
