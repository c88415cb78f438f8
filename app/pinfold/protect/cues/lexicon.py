"""Classes of English words, and the two ways to build a pattern from them."""

import re


def one_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


def opening(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{'|'.join(patterns)})(?![\w'])")


def anywhere(*patterns: str) -> re.Pattern[str]:
    """Searched in text that starts with a space. The literal lets the engine skip to the next word."""
    return re.compile(rf" (?:{'|'.join(patterns)})(?![\w'])")


# Verbs that a prohibition takes even in the middle of a run-on sentence.
ACT = one_of("""
    ever touch delete remove drop push commit merge deploy send email contact call message text share post publish
    modify edit overwrite install spend buy book pay mention reveal use add restart rename act reply suggest recommend
""")
VERBS = frozenset(
    """
    abort accept access act add address adhere admit aim alert allow amend analyse analyze annotate answer apologise
    apologize append apply approve archive ask assert assign assume attach avoid back base batch bcc be begin bill
    bind block bold book branch bring build bump buy bypass cache call cancel cap capitalise capitalize catch cc
    change charge check choose cite clean clear close combine comment commit compare compile comply configure confirm
    conform connect consider consult contact continue convert copy cover create cut declare decline decorate default
    define delegate delete deny deploy describe disable disclose discuss display do document double-check download
    draft drop edit email enable encrypt end enforce ensure escalate escape exceed exclude execute explain export
    expose express extend extract favor favour fetch file finish fix flag focus follow force force-push format forward
    generate get give go greet group guess handle hardcode hide highlight hold ignore implement import include indent
    inform inject inline install invent invite keep kill label leave let limit link lint list load lock log look loop
    mail maintain make mark mask match mention merge message migrate minimise minimize mock modify move name note
    notify obey obtain offer omit open order output overwrite pass pause pay pick pin ping place post prefer prefix
    prepend present preserve print prioritise prioritize proceed promise propose provide publish pull push put query
    quote raise read rebase recommend record redact refactor refer refund refuse regenerate register reject release
    rely remind remove rename replace reply report request require rerun reset resolve respect respond restart
    restrict retry return reuse reveal revert review rewrite round route run save say schedule search seek select sell
    send separate set share ship show sign skip sort speak specify spell spend split squash stage start state stay
    stick stop store strip submit suffix suggest summarise summarize switch tag take talk target tell test text throw
    touch track transfer translate treat trust try turn update upgrade upload use validate verify wait warn watch work
    wrap write
    """.split()  # noqa: SIM905
)
VERB = f"(?:{'|'.join(sorted(VERBS - {'be', 'get', 'give', 'let', 'stop', 'look'}))})"
_NOT_AN_ORDER = one_of("""
    better mind know knew think thought understand get got have had has worry care see saw seen been was were is are
    remember recall like want really even quite feel felt need agree believe bother heard did done gone made said
    told tried thanks a an the so too good great happy nice fun glad i you we it that this in on at again sure
    wanna seem matter hesitate found kept ran came took met went lost sent gave wrote bought before enough a-ok
""")
ORDER = rf"(?!{_NOT_AN_ORDER} )(?![a-z]+(?:[^e]ed|[^su]s|[^r]ing|\w\w\wring) )\w[\w-]*"
GAP = r"(?:\S+ ){0,8}?"
ME = "(?:me|us)"
CONSENT = one_of(
    "ok okay go go-ahead approval permission consent confirmation sign-off signoff say-so green signal word"
)
MONEY = r"(?:[$€£¥] ?\d\S*|\d\S* ?(?:[$€£]|dollars?|bucks|euros?|pounds|quid|usd|eur|gbp))"
REPLY = one_of("answers? repl(?:y|ies) responses? explanations? summaries messages outputs?")
LANGUAGES = one_of("""
    english french spanish german portuguese italian dutch russian chinese mandarin japanese korean polish turkish
    arabic hindi swedish norwegian danish finnish greek hebrew czech ukrainian vietnamese thai indonesian
""")
DIETS = one_of("""
    vegetarian veggie vegan pescatarian pescetarian coeliac celiac diabetic kosher halal teetotal keto
    (?:gluten|dairy|nut)[-\\s]free lactose[-\\s]intolerant
""")
BANNED = (
    r"(?:off[- ]limits|out of (?:bounds|scope)|forbidden|prohibited|banned|disallowed|read[- ]?only|a no[- ]go"
    r"|a no-no|sacred|untouchable|hands[- ]off|mandatory|compulsory|non-negotiable|confidential|off the table"
    r"|(?:not|never) (?:allowed|permitted|acceptable|to be [\w']+|yours to \w+|for you to \w+))"
)
