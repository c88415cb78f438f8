"""Cuts a user message into passages and sentences, leaving out logs, code and text that the user only shows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from pinfold.core.languages import HIDDEN
from pinfold.core.text import Span, sentence_ends, sentence_spans
from pinfold.core.user_text import prose_spans
from pinfold.protect.wording import bans_in

READ_AT_EACH_END = 100_000
"""Characters. Nobody types more, so the middle of a huge message is not read."""
PASSAGES_AT_EACH_END = 1000
LONGEST_REMARK = 250
"""Characters that a user types beside what they show."""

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
    r"|on .{6,120} wrote:$",
    re.I,
)
_GREETING = re.compile(
    r"(?:hi|hello|hey|dear|greetings|good (?:morning|afternoon|evening))\b[\w. '-]{0,40}[,:!]?$", re.I
)
_SIGN_OFF = re.compile(
    r"(?:(?:(?:kind|best|warm) )?regards|sincerely|yours(?: \w+)?|best(?: wishes)?|cheers|thanks|thank you)"
    r"(?:,[\w\s.'-]{0,60})?$",
    re.I,
)
_WRITING = (
    r"e-?mail|mail|article|text|essay|post|letter|message|sms|dm|story|poem|lyrics|transcript|paragraph|passage|review"
    r"|draft|excerpt|speech|recipe|chapter|contract|comment|tweet|notice|memo"
)
_PASTE = re.compile(
    r"\b(?:summari[sz]e|translate|proofread|rewrite|rephrase|paraphrase|critique|tl;?dr|what does (?:this|it) mean"
    r"|(?:this|these|following|here(?:'?s| is| are)|my|below is)"
    rf" (?:[\w'-]+ ){{0,3}}?(?:{_WRITING}|page|thread|ticket|report|readme"
    r"|log|output|error|console|content|script|feedback)s?"
    r"|(?!(?:i|we|you) )\w+ (?:wrote|writes|said|says|sent|replied|posted)|(?:got|received|found) (?:this|these)"
    r"|resum[eaoi]\w*|résum\w+|tradu[zcit]\w*|übersetze?|zusammen|riassumi|vertaal|переведи|перескажи)\b"
    r"[^:\n]{0,80}:(?=\s|$)|(?:翻译|总结|翻訳|要約|번역|요약)[^:：\n]{0,30}[:：]",
    re.I,
)
_ABOUT_A_TEXT = re.compile(
    rf"\b(?:(?:this|these|following|above) (?:[\w'-]+ ){{0,2}}?(?:{_WRITING})s?\b|(?:{_WRITING})s? (?:below|above)"
    r"|(?:summari[sz]e|translate|proofread|rephrase|paraphrase|critique|(?:reply|respond) to|thoughts on"
    r"|(?:think|make) (?:of|about)|got|received|sent (?:me|us)|forwarded(?: me)?)"
    r" (?:this|these|the (?:following|above))(?= *(?:[^\w\s]|$)| (?:from|in|into|to|for|today|and|please)\b)"
    r"|what does (?:this|the above) (?:mean|say)"
    r"|(?:is|does) (?:this|the above) (?:\w+ ){0,3}?(?:scam|spam|phish\w*|legit\w*|real|fake|true|genuine|fraud\w*"
    r"|polite|rude|legal|sound|read)\b)",
    re.I,
)
"""A remark about writing that stands beside it, with no colon to mark where that starts."""
_TYPED_AFTER = re.compile(r"[a-z]|(?:Also|And|But|BTW|Btw|By the way|Oh)\b|.*\b(?:yet|for now|until I|ask me)\b", re.S)
"""How a user's own words after a paste differ from its last paragraph."""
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
    numbered: bool = False


def passages(text: str) -> list[TypedPassage]:
    found = [passage for span in _ends(text, prose_spans(text)) for passage in _passages(text, *span)]
    del found[PASSAGES_AT_EACH_END:-PASSAGES_AT_EACH_END]
    found = _outside_quotes(text, found)
    for index, passage in enumerate(found):
        if (start := _paste_start(text, found, index)) is not None:
            lead = [replace(passage, end=start)] if start > passage.start else []
            return found[:index] + lead + _after_paste(text, found[index + 1 :], has_begun=start < passage.end)
    return found[_remark_on_the_rest(text, found) :]


def sentences(text: str, passage: TypedPassage) -> Iterator[tuple[Span, str]]:
    """Each sentence's place, and its text with inline code and quotations hidden."""
    typed = text[passage.start : passage.end]
    # Some clients put quotation marks around a whole message.
    is_wrapped = typed[0] == typed[-1] == '"' and len(typed) > 80 and typed.count('"') == 2 and typed == text.strip()
    masked = typed if is_wrapped else _QUOTED.sub(_hide, typed)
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
            numbered = bool(bullet and any(map(str.isdigit, bullet[0])))
            found.append(TypedPassage(stop - len(line), stop, bool(bullet), heading, not above, numbered))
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


def _outside_quotes(text: str, found: list[TypedPassage]) -> list[TypedPassage]:
    """Without a quotation of several paragraphs, which `_QUOTED` does not see."""
    lines = [text[passage.start : passage.end] for passage in found]
    unpaired = [at for at, line in enumerate(lines) if sum(map(line.count, '"“”')) % 2]
    for first, last in pairwise(unpaired):
        if lines[first][0] in '"“' and lines[last][-1] in '"”' and last - first < len(found) - 1:
            return found[:first] + found[last + 1 :]
    return found


def _paste_start(text: str, found: list[TypedPassage], index: int) -> int | None:
    """Where shown text starts, if this passage opens it or leads into it."""
    passage, following = found[index], found[index + 1 : index + 2]
    line = text[passage.start : passage.end]
    if _MAIL.match(line) or (_GREETING.match(line) and (index or line[:4].lower() == "dear")):
        return passage.start
    if following and "```" in text[passage.end : following[0].start]:
        return None  # the fence holds what it shows
    if (":" in line or "：" in line) and (lead := _PASTE.search(line)) and not _OWN_RULES.search(line, 0, lead.end()):
        return passage.start + lead.end()
    leads = following and not following[0].item and _is_about_a_text(line)
    # After a longer passage, it is that passage that the remark is about.
    is_opening = all(len(list(sentence_spans(text, p.start, p.end))) <= 2 for p in found[:index]) if leads else False
    return passage.end if is_opening and index < 3 else None


def _is_about_a_text(line: str) -> bool:
    return len(line) <= LONGEST_REMARK and bool(_ABOUT_A_TEXT.search(line))


def _remark_on_the_rest(text: str, found: list[TypedPassage]) -> int:
    """Where the user starts to speak, in a message that is a paste and then a question about it. Else 0."""
    for at in range(max(len(found) - 2, 1), len(found)):
        remark = text[found[at].start : found[at].end]
        # With code or a log beside it, the remark is about that.
        is_alone = not (text[found[-1].end :].strip() or text[found[at - 1].end : found[at].start].strip())
        if found[at].after_gap and is_alone and not remark.endswith(":") and _is_about_a_text(remark):
            return at
    return 0


def _after_paste(text: str, rest: list[TypedPassage], has_begun: bool) -> list[TypedPassage]:
    """The paragraphs at the end in which the user speaks again."""
    signed = [at for at, passage in enumerate(rest) if _SIGN_OFF.match(text[passage.start : passage.end])]
    starts = [at for at, passage in enumerate(rest) if passage.after_gap or not (at or has_begun)]
    end = len(rest)
    for at in reversed(starts):
        words = text[rest[at].start : rest[end - 1].end]
        follows_output = at > 0 and bool(text[rest[at - 1].end : rest[at].start].strip())
        is_outside = (signed and at > signed[-1] and not words.upper().startswith(("PS", "P.S"))) or follows_output
        if len(words) > LONGEST_REMARK or not (is_outside or _TYPED_AFTER.match(words) or _is_about_the_work(words)):
            break
        if signed and at <= signed[-1]:
            break
        end = at
    return rest[end:]


def _is_about_the_work(words: str) -> bool:
    """Whether a paragraph is one sentence that forbids what agents do to code, as few mails or articles would."""
    return len(list(sentence_spans(words))) == 1 and any(ban.act.kind != "tool" for ban in bans_in(words))


def _hide(quoted: re.Match[str]) -> str:
    # A quotation may hold the full stop of the sentence around it.
    ends_sentence = quoted[0][-2] in ".!" and quoted.string[quoted.end() : quoted.end() + 2].strip().isupper()
    return HIDDEN * (len(quoted[0]) - 1) + ("." if ends_sentence else HIDDEN)
