"""Cuts a user message into passages and sentences, leaving out logs, code and quoted text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pinfold.core.languages import HIDDEN
from pinfold.core.text import Span, sentence_ends, sentence_spans
from pinfold.core.user_text import prose_spans

READ_AT_EACH_END = 8000
"""Characters. People type before or after what they paste, so the middle of a huge message is not read."""
PASSAGES_AT_EACH_END = 200

_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n|\Z)")
_BULLET = re.compile(r"\s*(?:[-*+•–·▪] +(?:\[[ xX]\] )?|[-•・](?=[^\W\d])|\(?\d{1,2}[.)] +|\d{1,2}、|[a-z]\) )")
_HEADING = re.compile(r"\s*(?:#{1,6} |\*\*[^*]{1,60}\*\*:?\s*$)")
_MACHINE_START = re.compile(
    r"[>|$➜❯{}@]\s|>|[{}]|//|/\*|#!|#include|@@|\+\+\+|---|===|___|[+-]\s{4}|\[?\d{2,4}[-/:]\d\d[-/:]\d|\d+[:|\t] ?\s"
    r"|\d+(?:→|:#)|\[\S+ [\da-f]{7,40}\] "
    r"|\[?(?:INFO|WARN(?:ING(?!: [A-Z]))?|DEBUG|ERROR|FATAL|TRACE|FAILED|PASSED)\b"
    r"|\[(?:info|warn|debug|error)\w*\]|E {3}"
    r"|npm (?:WARN|ERR|warn|error)|[a-z]+: [^\s/]*+/\S+: |(?=[a-f]*\d)[\da-f]{7,40} "
    r"|(?:[\w.]*(?:Error|Exception|Warning)|error|warning|fatal|hint|remote|panic|usage)(?:\[\w+\])?:"
    r"|File \"|at (?:async |new )?\S+ \(|[\w./-]+:\d+[: ]|\"[\w -]+\": |[\w.\[\]]+ [-+:]?= "
    r"|[A-Z][a-z]{2} +\d+ \d\d:\d\d"
    r"|(?:def|class|func|function|fn) \w+[(:]|(?:const|let|var) \w+ ?[=:]|import [\w.]+$|from [\w.]+ import "
    r"|\w+@[\w.-]+:|[dl-]?(?:[r-][w-][xst-]){3}[@+.]? +\d|[\w./-]+\(\d+,\d+\): |\d+\t|%%"
    r"|(?:if|for|while|elif|assert|raise|return|print)\b ?[\w.]*[(\[]|SELECT .* FROM |<!--|</?\w+>$"
)
_MACHINE_END = ("{", "}", ");", "*/", "):", "\\")
_CODE_COMMENT = re.compile(r"\s+#|# [a-z]|# (?:TODO|NOTE|FIXME)")
_FIELD = re.compile(r"\s+\w+: (?:'[^']*'|\"[^\"]*\"|\S+),?$")
_MAIL = re.compile(
    r"\W*(?:forwarded message|original message|begin forwarded)|(?:from|von|de): .{0,80}@|subject: |issue:$"
    r"|on .{6,120} wrote:$|dear [\w. ]{2,40},$",
    re.I,
)
_PASTE = re.compile(
    r"\b(?:summari[sz]e|translate|proofread|rewrite|rephrase|paraphrase|critique|tl;?dr|what does (?:this|it) mean"
    r"|(?:this|these|following|here(?:'?s| is| are)|my|below is)"
    r" (?:[\w'-]+ ){0,3}?(?:e-?mail|article|text|essay|post|letter"
    r"|message|story|poem|lyrics|transcript|paragraph|passage|review|draft|page|excerpt|log|output|error|thread|speech"
    r"|recipe|chapter|contract|ticket|report|content|script|comment)s?|(?:he|she|they|it) (?:wrote|said|says|sent)"
    r"|resum[eaoi]\w*|résum\w+|tradu[zcit]\w*|übersetze?|zusammen|riassumi|vertaal|переведи|перескажи)\b"
    r"[^:\n]{0,80}:(?=\s|$)|(?:翻译|总结|翻訳|要約|번역|요약)[^:：\n]{0,30}[:：]",
    re.I,
)
_OWN_RULES = re.compile(r"\b(?:rules?|when(?:ever)?|always|never|don'?t|do not|from now|instructions)\b", re.I)
_QUOTED = re.compile(
    r"`[^`]{1,400}`|\"[^\"]{1,600}\"|“[^“”]{1,600}”|«[^«»]{1,600}»|„[^„“]{1,600}“|「[^「」]{1,600}」"
    r"|'(?<![\w']')\w(?:[^']|(?<=\w)'(?=\w)){1,200}+'(?!\w)"
)
_DANGLING = re.compile(
    r"(?:,|\b(?:the|an?|to|of|or|and|in|on|for|with|without|unless|until|under|before|my|your|any|i|is|are|not"
    r"|never))\Z"
)
_FRESH_START = re.compile(
    r"(?!I\b)[A-Z][a-z']*\b|(?:never|always|do ?n['o]?t|no|ask me|also|btw|please|pls|from now)\b|<"
)
_PROSE_END = re.compile(r"[^\W\d]{2} [^\W\d]+(?: \S+)?\Z|[^\x00-\u2e7f]\Z|^\S+ ?\S*\Z")


@dataclass(slots=True)
class TypedPassage:
    """A paragraph, a list item or a line that stands alone."""

    start: int
    end: int
    item: bool = False
    heading: bool = False
    after_gap: bool = True
    pasted: bool = False
    """It follows a mail header, or words such as "summarise this:"."""


def passages(text: str) -> list[TypedPassage]:
    found = [passage for span in _ends(text, prose_spans(text)) for passage in _passages(text, *span)]
    del found[PASSAGES_AT_EACH_END:-PASSAGES_AT_EACH_END]
    for index, passage in enumerate(found):
        if (start := _paste_start(text, passage)) is not None:
            return found[:index] + _around_paste(passage, start, found[index + 1 :])
    return found


def sentences(text: str, passage: TypedPassage) -> Iterator[tuple[Span, str]]:
    """Each sentence's place, and its text with inline code and quotations hidden."""
    masked = _mask(text[passage.start : passage.end])
    for start, end in sentence_spans(masked, wrapped=True):
        yield (passage.start + start, passage.start + end), masked[start:end]


def _ends(text: str, spans: list[Span]) -> list[Span]:
    if sum(end - start for start, end in spans) <= 2 * READ_AT_EACH_END:
        return spans
    head, tail = _take(spans, 1), _take(spans[::-1], -1)[::-1]
    # The cuts fall within sentences, and half a rule may say the opposite of the whole.
    (start, cut), (resume, end) = head.pop(), tail.pop(0)
    cut = max(sentence_ends(text, start, cut), default=start)
    resume = next(sentence_ends(text, resume, end), end)
    return [*head, (start, cut), (resume, end), *tail]


def _take(spans: list[Span], direction: int) -> list[Span]:
    taken, left = [], READ_AT_EACH_END
    for start, end in spans:
        if end - start >= left:
            taken.append((start, start + left) if direction > 0 else (end - left, end))
            break
        taken.append((start, end))
        left -= end - start
    return taken


def _passages(text: str, start: int, end: int) -> list[TypedPassage]:
    found: list[TypedPassage] = []
    above = ""
    for match in _LINE.finditer(text, start, end):
        raw = match[0].rstrip()
        bullet = _BULLET.match(raw)
        line = raw[bullet.end() if bullet else 0 :].lstrip().lstrip("\ufeff")
        stop = match.start() + len(raw)
        if not line or (_is_machine(raw, line) and not _MAIL.match(line)):
            above = ""
            continue
        heading = bool(_HEADING.match(raw))
        if above and not bullet and not heading and not found[-1].heading and _wraps(above, line):
            found[-1].end = stop
        else:
            found.append(TypedPassage(stop - len(line), stop, bool(bullet), heading, after_gap=not above))
        above = line
    return found


def _is_machine(raw: str, line: str) -> bool:
    if _MACHINE_START.match(line) or line.endswith(_MACHINE_END) or _FIELD.match(raw):
        return True
    return bool(_CODE_COMMENT.match(raw)) and len(line.split()) > 3


def _wraps(above: str, line: str) -> bool:
    """Whether a line break falls within a sentence, rather than between two unpunctuated ones."""
    if above.endswith((".", "!", "?", ":", "。", "！", "？", "：")):
        return False
    if _DANGLING.search(above[-9:]):
        return True
    if _FRESH_START.match(line) or not _PROSE_END.search(above[-40:]):
        return False
    return len(above) >= 36 or bool(_DANGLING.match(line.partition(" ")[0]))


def _paste_start(text: str, passage: TypedPassage) -> int | None:
    line = text[passage.start : passage.end]
    if _MAIL.match(line):
        return passage.start
    if (":" in line or "：" in line) and (lead := _PASTE.search(line)) and not _OWN_RULES.search(line, 0, lead.end()):
        return passage.start + lead.end()
    return None


def _around_paste(first: TypedPassage, start: int, rest: list[TypedPassage]) -> list[TypedPassage]:
    """What leads into a paste, and the last paragraph after it, where the user may be speaking again."""
    lead = [TypedPassage(first.start, start, first.item, after_gap=first.after_gap)] if start > first.start else []
    gaps = [index for index, passage in enumerate(rest) if passage.after_gap]
    # A paste that has not begun by the first gap begins there.
    begun = start > first.start and (start < first.end or gaps[:1] != [0])
    closing = rest[gaps[-1] :] if len(gaps) > (0 if begun else 1) else []
    for passage in closing:
        passage.pasted = True
    return lead + closing


def _mask(passage: str) -> str:
    if passage[0] == passage[-1] == '"' and passage.count('"') == 2 and len(passage) > 80:
        return passage
    return _QUOTED.sub(_hide, passage)


def _hide(quoted: re.Match[str]) -> str:
    # A quotation may hold the full stop of the sentence around it.
    ends_sentence = quoted[0][-2] in ".!" and quoted.string[quoted.end() : quoted.end() + 2].strip().isupper()
    return HIDDEN * (len(quoted[0]) - 1) + ("." if ends_sentence else HIDDEN)
