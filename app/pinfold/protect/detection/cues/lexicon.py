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
    abort accept access acknowledge act activate adapt add address adhere adjust admit adopt advise aim alert align
    allow amend analyse analyze annotate answer anticipate apologise apologize append apply approve archive articulate
    ask assert assign assume attach audit authenticate avoid back base batch bcc be begin bill bind block bold book
    branch break bring build bump buy bypass cache calculate call cancel cap capitalise capitalize capture catch cc
    centralize change charge check choose cite clarify clean clear close collect combine comment commit communicate
    compare compile comply compose compute configure confirm conform connect consider consolidate construct consult
    contact continue convert coordinate copy cover create cut debounce decide declare decline decorate decouple
    deduplicate default define delegate delete demonstrate deny deploy deprecate derive describe design detect
    determine disable discard disclose discuss display distinguish do document double-check download draft drop edit
    eliminate email embrace emit emphasize employ enable encapsulate encode encourage encrypt end enforce ensure
    escalate escape establish evaluate examine exceed exclude execute exercise explain export expose express extend
    extract favor favour fetch file finish fix flag focus follow force force-push format forward gather generate get
    give go greet group guard guess guide handle hardcode hide highlight hold identify ignore implement import include
    incorporate indent indicate inform initialize inject inline inspect install instantiate instruct integrate
    interpret introduce invent investigate invite invoke isolate iterate justify keep kill label learn leave let
    leverage limit link lint list listen load locate lock log look loop mail maintain make manage mark mask match
    maximize memoize mention merge message migrate mimic minimise minimize mirror mock modify monitor move name
    normalize note notify obey observe obtain offer omit open optimize order organise organize outline output override
    overwrite parameterize parse pass pause pay perform persist pick pin ping place populate post prefer prefix
    prepare prepend present preserve prevent print prioritise prioritize proceed promise propagate propose protect
    provide publish pull push put query quote raise read rebase recommend record redact reduce refactor refer reflect
    refund refuse regenerate register reinstall reject release rely remain remind remove rename render reorder repeat
    replace reply report represent reproduce request require rerun reserve reset resolve respect respond restart
    restore restrict retain retrieve retry return reuse reveal revert review rewrite round route run sanitize save say
    scan schedule search seek select sell send separate serialize set share ship show sign simplify skip solve sort
    speak specify spell spend split squash stage standardize start state stay stick stop store strip strive submit
    substitute suffix suggest summarise summarize switch sync tag take talk target teach tell test text throw touch
    track transfer transform translate treat trigger trim trust try turn update upgrade upload use utilise utilize
    validate verify wait warn watch work wrap write
    """.split()  # noqa: SIM905
)
VERB = f"(?:{'|'.join(sorted(VERBS - {'be', 'get', 'give', 'let', 'stop', 'look'}))})"
_NOT_AN_ORDER = one_of("""
    better mind know knew think thought understand get got have had has worry care see saw seen been was were is are
    remember recall like want really even quite feel felt need agree believe bother heard did done gone made said
    told tried thanks a an the so too good great happy nice fun glad i you we it that this in on at again sure
    wanna seem matter hesitate found kept ran came took met went lost sent gave wrote bought before enough a-ok
""")
ORDER = rf"(?!{_NOT_AN_ORDER} )(?![a-z]+(?:[^e]ed|[^sua]s|[^r]ing|\w\w\wring) )\w[\w-]*"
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
