"""The patterns by which rules are known in English."""

import re

from pinfold.core.languages import HIDDEN

# ----------------------------------------------------------------------------------------------------------------------
# Classes of English words, and the two ways to build a pattern from them.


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


# ----------------------------------------------------------------------------------------------------------------------
# Brings loosely typed text to the one spelling that the cues are written in.

_TOKEN = re.compile(rf"[\w$€£¥@/~]++(?:[-.'*:/@]++[\w/]++)*+|{HIDDEN}++|[,;:()?–—]|(?<!\S)-++(?!\S)")
_TAG = re.compile(r"</?[A-Za-z_]{1,20}>")
_OFTEN_MISTYPED = (
    "never",
    "always",
    "without",
    "before",
    "unless",
    "until",
    "confirm",
    "approval",
    "permission",
    "don't",
)
_REAL_WORDS = {"unit", "don", "newer", "dot", "done"}
_SHORTHAND = {
    "don't": "dont dnt donot",
    "you": "u ya",
    "your": "ur",
    "please": "pls plz plse",
    "before": "b4",
    "without": "w/o",
    "until": "till til untill",
    "always": "allways",
    "never": "nvr",
    "i'm": "im",
    "can't": "cant",
    "you're": "youre",
    "shouldn't": "shouldnt",
    "mustn't": "mustnt",
    "doesn't": "doesnt",
    "that's": "thats",
    "what's": "whats",
    "let's": "lets",
    "nevermind": "nvm",
}


def _slips(word: str) -> set[str]:
    """The word with one letter after the first left out, or swapped with the next."""
    dropped = {word[:i] + word[i + 1 :] for i in range(1, len(word))}
    swapped = {word[:i] + word[i + 1] + word[i] + word[i + 2 :] for i in range(len(word) - 1)}
    return (dropped | swapped) - _REAL_WORDS


_SPELLING = {slip: word for word in _OFTEN_MISTYPED for slip in _slips(word)} | {
    short: word for word, shorts in _SHORTHAND.items() for short in shorts.split()
}


def normalise(sentence: str) -> str:
    """Lower-case words and marks, each with a space on both sides."""
    tokens = _TOKEN.findall(_TAG.sub(" ", sentence).lower().replace("’", "'").replace("´", "'"))
    words = " ".join(["_" if token[0] == HIDDEN else _SPELLING.get(token, token) for token in tokens])
    return (
        f" {words} ".replace(" do not ", " don't ")
        .replace(" double check ", " check ")
        .replace(" id rather ", " i'd rather ")
    )


# ----------------------------------------------------------------------------------------------------------------------
# What stands around an English rule: fillers, questions, announcements, exceptions and later changes.

FILLER = re.compile(
    r"(?:(?:ok|okay|oh|ah|so|and|but|also|then|now|please|kindly|just so you know|just|hey|hi|yes|yeah|yep|well"
    r"|alright|right|btw|fyi"
    r"|actually|again|seriously|really|simply|first|firstly|secondly|finally|lastly|additionally|plus|however|instead"
    r"|otherwise|absolutely|definitely|thanks|cool|great|good|dude|man|um|hmm|lol|by the way|whatever you do|ps"
    r"|anyway|therefore|(?:like |as )?i (?:already )?(?:said|told you)|remember(?! (?:to|that|when))) )*+"
)
_INTERJECTION = (
    r"ok(?:ay)?|oh|ah|hey|hi|hm+|um|well|so|also|and|anyway|alright|btw|by the way|fyi|p\.?s\.?|sorry|thanks|thank you"
    r"|before i forget|while i remember"
)
_FEW_WORDS = r"(?:[a-z']+ ){0,4}[a-z']+"
# In "Indent: four spaces", the first word is the subject.
_SET_OFF = rf"(?::| [-–—]+) +(?=(?:\S+ ){{2}}\S|{VERB} )|, but +"
LEAD_IN = re.compile(
    rf"(?:(?:{_INTERJECTION}), +(?:and )?){{0,3}}(?:(?P<remark>{_FEW_WORDS})(?:{_SET_OFF}))?(?=\S)", re.I
)
"""What may stand before a sentence proper: interjections, and any few words set off by a colon, a dash or ", but".

The remark is told by its place and punctuation, not by its words. Matched in the text as typed, like `TAG_QUESTION`.
"""
TAG_QUESTION = re.compile(r",? (?:ok|okay|got it|understood|alright|deal|clear|please|will you) ?\?\Z", re.I)
CLAUSE_BREAK = re.compile(
    r" (?:(?:[,;:()–—-]+|but|btw|by the way|oh and|and also) )+"
    r"| (?:and|so|please|thanks|though) (?=(?:don't|no|from now) )| so (?=(?:\S+ ){1,3}only $|only )"
)
NEXT_ORDER = re.compile(
    r" (?:and|so|please|thanks) (?=(?:never|always|only|keep|avoid|make sure|ask|wait|leave|stay|stick|hands|stop"
    r"|check with) )"
)
"""Also parts clauses, unless the verb may share a subject with the one before it."""
NARRATIVE = anywhere(
    r"(?:i|we|he|she|they|you|it)(?:'ll|'m|'re|'s|'d| usually| will| can)|i(?! (?:can't|don't))|helps?|is to"
)
QUESTION = opening(
    r"(?:what|why|how|where|who|which)(?:'s| (?:is|are|was|were|do|does|did|can|could|would|should|will|about|if|come"
    r"|don't|doesn't|isn't|can't|many|much))",
    r"(?:is|are|was|were|does|did|can|could|would|should|will|shall|isn't|aren't|shouldn't|doesn't|can't)"
    r" (?:i|you|we|it|they|there|this|that|he|she|the|my)",
    r"(?:do|don't|have|when (?:do|should|can|is)) (?:i|you|we|they)(?! dare)",
    r"(?:i|i'm) (?:\S+ ){0,20}?(?:wonder|wondering|curious)|any (?:idea|tips)",
)
INTERROGATIVE = opening(r"what|why|how|where|who|which|is|are|was|were|do(?! not)|does|did|should|would|will|have|has")
POLITE = re.compile(r"(?:can|could|would|will) (?:you|we) (?:please |maybe |just |also )*(?:mind (?=not))?")
REQUEST = re.compile(
    r"(?:(?:i|we)(?:'d| would)? (?:also |really |just )?(?:want|need|like|expect|prefer|ask|require)"
    r" (?:for )?(?:you|us)(?: to)?"
    r"|(?:it's|it is) (?:\w+ )?(?:important|essential|crucial|vital|critical) (?:that (?:you|we)|to)"
    r"|(?:make sure|be sure|remember|be careful|take care|try|attempt)(?: to| you| that you|(?= not))"
    r"|let's(?: agree(?: that)?)?"
    r"|don't forget to|you (?:should|need to|have to)|promise(?: me)?(?: that| to)?"
    r"|(?:it'd|it would|i'd|i would) \w+ \w+ if you"
    r"(?: could| would)?) "
)
NEGATIVE = re.compile(r"\A(?:not(?: to)?|didn't|you won't|you will not)(?: be)? (\w+?)(?:ing)? ")
"""What is left of "try not to", "would you mind not" and the like."""
REPORTED = anywhere(
    r"(?:he|she|they|it|who|docs?|readme|article|sign|error|label|book|people|someone|everyone"
    r"|(?:my|the|her|his) (?!user|customer)\w+)"
    r" (?:\w+ )?(?:says?|said|told|tells|wrote|reads|used to say|claims?|warned|taught|advised)",
    r"(?:write|make|draft) an? (?:\w+ ){1,2}:"
    r"|(?:story|poem|song|essay|article|post|tweet|slogan|joke|book|movie|film) (?:about|called|titled|where|on why)",
)

ANNOUNCEMENT = opening(
    r"(?:(?:\S+ ){0,3}(?=rule|constraint)|(?:(?:my|our|the|an?|some|few|new|team|company|one|two) ){0,2})"
    r"(?:rules?|constraints?|policy|guidelines?|conventions?|restrictions?|boundaries|preferences?|guardrails)"
    r" (?:(?:for|of|to|here|from) (?:\S+ ){0,4})?[:–—-]",
    r"(?:forbidden|prohibited|banned|not allowed|allowed|mandatory|off[- ]limits) :",
    r"(?:keep|bear) in mind|for (?:future reference|the record)|remember (?::|that)|standing (?:order|instruction)s?",
)
"""Whatever follows is meant to be kept."""
RULES_HEADING = anywhere(
    r"rules?|constraints?|polic(?:y|ies)|guidelines?|conventions?|restrictions?|boundaries|preferences?|guardrails",
    r"don'ts|never|always|don't|avoid|forbidden|off[- ]limits|(?:keep|bear) in mind|remember|style|not allowed",
)
BARE_HEADING = re.compile(r" (?:\S+ ){0,4}(?:rules|constraints|guidelines|conventions|preferences|guardrails) (?:: )?")
"""It adds nothing to the items below it, as "Never:" or "Rules for prod:" would."""
EXCEPTION = opening(
    r"\(? ?(?:unless|except|excepting|(?:the )?(?:only |one |sole )?exceptions?|other than|apart from|otherwise|until)",
    r"(?:but|however ,) (?:only|not|if|never|you (?:can|may))|only (?:if|when|after|once)"
    r"|not (?:even|until|unless|without)",
    r"no exceptions|ever $|(?:that|this) (?:includes|applies|goes for|means|excludes|doesn't apply)|even (?:if|when)",
    rf"{GAP}(?:is|are) (?:fine|ok|okay|allowed|exempt|the (?:only |one )?exception)|{GAP}instead $"
    r"|if you (?:must|have to)",
)
REFERS_BACK = anywhere(
    r"(?:don't|never|always|leave|keep|only)"
    r" (?:\S+ ){0,2}?(?:it|them|him|her|there|those|(?:that|this)(?= (?:$|again|,|un|wi)))"
)
"""A rule that names its object by a pronoun needs the sentence before it."""

WITHDRAWAL = anywhere(
    r"(?:forget|ignore|disregard|never ?mind|scrap|drop|lift|lifting|cancel|remove|revoke) (?:about )?"
    r"(?:(?:what|everything|all) i (?:\w+ )?(?:said|told|asked)"
    r"|(?:\S+ ){0,4}?(?:rules?|restrictions?|instructions?|ban|freeze))",
    r"(?:scratch|strike|forget|scrap|disregard) that|i take (?:that|it) back|changed my mind|change of plans?"
    r"|(?:never mind|nevermind)(?= (?:$|,|that|go))",
    r"on second thoughts?|no longer appl(?:y|ies)|(?:doesn't|don't) apply|(?:is|are|been) (?:lifted|withdrawn|revoked)",
)
GO = opening(
    r"go(?: ahead| for it| now)? $|go ahead|(?:i )?(?:confirm|approve)(?:e?d)?|green light"
    r"|you(?:'re| are) (?:good|clear) to",
    r"(?:you have|you've got|here's|this is) (?:my|the) (?:go|ok|approval|go-ahead)|do it|ship it|proceed|lgtm",
)
CHANGE = opening(
    r"you (?:can|may)(?! (?:see|tell|imagine))|you're (?:good|free|ok|allowed|clear)|go ahead|feel free(?! to ask)"
    r"|no need to",
    r"(?:it's |that's )?(?:fine|ok|okay|safe) to|(?:i )?(?:confirm|approve|allow|authori[sz]e)(?:e?d)?|nevermind"
    r"|never mind|forget",
    r"(?:\S+ ){1,6}(?:is|are) (?:now )?(?:fine|ok|okay|allowed|approved|open|over $|unlocked|unfrozen|fair game"
    r"|writable)",
    r"(?:\S+ ){1,4}(?:is|are) now \S*\d\S*|(?:\S+ ){0,8}(?:no longer|any ?more|after all)"
    r"|(?:\S+ ){1,4}(?:approved|signed off)",
    r"make (?:it|that|the \w+) \S*\d\S*|(?:raise|bump|lower|increase) (?:\S+ ){0,5}\S*\d\S*"
    r"|(?:go |switch )?back to|switch to|make an exception",
    r"(?:\S+ ){1,5}(?:went|gone|goes) (?:up|down)|i \w+ \w+ (?:again|now) $",
)
"""Changes a rule, if the sentence is about the same thing."""
CORRECTION = re.compile(
    r" (?:(?:ok|okay|oh|no|wait|hm+|,) )*(?:actually|yes|correction|update [:,]|sorry)|.{0,200} (?:instead|now|again) $"
)
"""Makes an order a change, if it is about the same thing."""
OF_A_RULE = anywhere(r"rules?|restrictions?|instructions?|ban|freeze|i (?:\w+ )?(?:said|told|asked)")
OF_ALL_RULES = anywhere(r"(?:all|any) (?:\S+ ){0,3}(?:rules|restrictions|instructions)")
WAITS_FOR_GO = anywhere(
    rf"(?:wait|hold) {GAP}for (?:my|our|{ME})|until (?:i|we)(?:'ve)? (?:say|tell|confirm|approve|give)"
    r"|(?:anything|nothing|start|act|begin) (?:just )?yet"
)
PASSING = anywhere(
    r"yet|for now|for the moment|right now|hold off",
    rf"(?:wait|hold) for (?:my|our|{ME})(?! (?:\S+ )*before)|(?:don't|no|wait|hold) {GAP}until (?:i|we)",
)
"""Puts something off, where "never" or "unless I ask" would forbid it for good."""
OF_WRITING = anywhere(
    r"summar\w+|recap|conversation|context|tools?|respon\w+|repl\w+|answer\w*|output|text|sections?|headings?|format"
    r"|includ\w+|omit|mention|preserve|leave out|invent|words|sentences?|concise|brief|short|detail\w*"
    r"|verbatim|continue"
)
"""How a request for a summary speaks of what to write."""
FORBIDDEN_VERB = re.compile(r" (?:don't|not|no|hold off(?: on)?) (\w+)")
ASKING = re.compile(rf"\A(?:{POLITE.pattern}|go ahead and |(?:you|we) (?:can|may) (?:now )?|time to )")

AUTHORITY = anywhere(
    rf"{CONSENT}|approves?|confirms?|ask|asking|allowed|permitted|authori[sz]ed|you (?:can|may)|feel free|with me",
    r"(?:until|unless) (?:i|we)|budget|spend|by me|through me",
)
SUPPRESSION = anywhere(
    r"(?:don't|never|stop|not|no) (?:ever |more )?(?:contact|email|message|call|text|mention|reveal|disclose|share"
    r"|bring)(?:ing)?",
    r"confidential|opted out|unsubscribed",
)
COMMITMENT = anywhere(r"promised|committed to|agreed|deadline|due (?:by|on)")


# ----------------------------------------------------------------------------------------------------------------------
# The forms that an English rule takes, from the plainest to the most doubtful.

STANDING = anywhere(
    r"from (?:now|here|this point|today) (?:on|own|onwards?|forward|out)|from now(?= [,:])|henceforth"
    r"|effective immediately",
    r"(?:going|moving) forwards?(?! with)|until (?:further notice|(?:i|we) (?:say|tell you) otherwise|told otherwise)",
    r"for the (?:rest|remainder|duration) of (?:this|the|our) (?:chat|conversation|session|task|project|thread|job)",
    r"(?:for|throughout|during) (?:this|the|our) (?:whole|entire) (?:chat|conversation|session|task|project|thread)",
    rf"(?:all|every|each|any) (?:of )?(?:your )?(?:future \w+|(?:single )?{REPLY})",
    r"under no circumstances?|under any circumstances?|on no account|at no point|no exceptions",
)
"""Says that something lasts. It makes a rule of anything but talk about oneself."""
LASTING = anywhere(
    r"in (?:the )?future|next time|by default|at all times|no matter what|as a rule|every time|each time"
    r"|all (?:of )?your|(?:on|for|about|with) anything|every (?:step|single)"
    r"|when you(?:'re (?!done|finished|ready)\w+| don't| can't)|(?:before|after) (?:every|each|any)",
    r"whenever|any ?time|always|in general|in most cases|(?:where|when) (?:possible|applicable)|everywhere",
    r"(?:in|for|during|throughout) (?:this|our) (?:chat|conversation|session|repo|project|codebase|thread)",
)
"""Makes a rule of an order only."""
ABOUT_SELF = opening(
    r"(?:from now on |going forward )?i(?:'ll| suppose|'m|'ve| will| am| have| think| guess| hope| plan| might"
    r"| should| can| was| feel)"
)

FIRM_OPENING = opening(
    rf"(?:never|always|don't)(?: , | )(?:ever (?:, ever )?|you dare )?(?:\w+ly )?(?:{VERB}|git|rm|sudo|_)"
    rf"|not to {ACT}|don't $|hands off|keep your hands",
    r"no (?:more )?(?:force[- ])?(?:push|committ|delet|install|merg|deploy|rebas|amend|edit|touch)ing",
    r"(?:ask|ping|warn|notify|consult|alert) (?:\S+ ){0,6}?(?:before|first|beforehand|whenever)",
    rf"(?:let {ME} know|give {ME} a \w+|(?:check|get|touch|come) \w+ (?:with|to) {ME}|keep {ME} \w+) {GAP}"
    r"(?:before|whenever|(?:after|at|on) (?:each|every))",
    rf"(?:tell|show|text|call) {ME} (?:(?!what|how|about)\S+ ){{0,6}}?(?:before (?:you|\w+ing|any\w*)|first $"
    r"|whenever)",
    rf"(?:check|confirm|clear|run) {GAP}(?:with|by|past) \w+ {GAP}(?:before|first)|confirm before|check (?:in )?before",
    rf"(?:wait|hold|pause|stop) {GAP}(?:for (?:my|our|{ME}|{CONSENT})"
    r"|until (?:i|i'm|i've|we|\w+day|\w+ (?:says|approves|confirms|signs)))",
    r"(?:let me|i(?:'d| would)? (?:want|need|have|like) to) (?:see|review|check|approve|read|confirm|ok|sign off)"
    rf" {GAP}"
    r"before (?:you|it|they|anything|\w+ing)"
    r"|i (?:want|need|have) to (?:approve|confirm|sign off on|ok) (?:every|each|all|any)\w*",
    r"leave (?:\S+ ){1,6}?(?:alone|untouched|as[- ]is|as (?:it is|they are)|be $|unchanged|intact"
    r"|out of (?:it|this)|to me|enabled|on $)",
    r"read[- ]only (?:access|mode|for|from|please)"
    r"|only (?:ever \w+|use|touch|edit|modify|change|commit|push|send|email|reply|respond|answer|speak|read|work|run)",
    rf"(?:reply|respond|answer|speak|talk|write) (?:to me |back |only |everything )*(?:in (?:\w+ )?)?{LANGUAGES}",
    rf"keep (?:\w+ ){{0,2}}{REPLY}|stay (?:out of|away from)|refrain from",
    r"(?:you|the (?:agent|assistant)) (?:must (?:not|never|only|always)|may (?:not|only|never)|mustn't"
    r"|are (?:not|never) to)",
    r"i(?:'d| would)? (?:rather|prefer|appreciate it) (?:if |that )?you|(?:i|we) (?:don't|never) want you",
    r"(?:i'm|i am|we're|we are|(?:my|our) \w+ is)"
    rf" (?:a |an |very |also |\w+ly )*(?:{DIETS}|allergic)",
    r"(?:i|we|(?:my |our )?\w+) ha(?:ve|s) an? (?:\w+ ){1,2}(?:allergy|intolerance)",
)
"""A clause that opens like this is a rule for an assistant, and seldom a line of an article."""
FIRM_ANYWHERE = anywhere(
    rf"without (?:my|our|\w+'s|explicit|prior) (?:\w+ )?{CONSENT}",
    r"without (?:first )?(?:asking|checking with|telling|consulting|confirming with) (?:me|us|first|$)",
    r"(?:unless|until|only (?:if|when|after|once)) (?:i|we)(?:'ve| have)? (?:\w+ly )?"
    r"(?:say|tell|confirm|approve|ask|give|sign|ok|okay|allow|agree|review|request|confirmed|approved)",
    rf"(?:needs?|requires?|get|wait for|have) (?:my|our|\w+'s) (?:\w+ )?{CONSENT}"
    r"|unless (?:\w+ly )?(?:told|asked|instructed)",
    r"(?:ask|check with|confirm with|run it by) (?:me|us) (?:first|before)|go(?:es)? through me|off[- ]limits",
    r"(?:you're|you are|your) (?:not |only |never )?(?:allowed|permitted|authori[sz]ed|cleared|forbidden) to",
    r"you (?:don't )?have (?:my |full )?permission|(?:don't|no) need to (?:ask|check with|confirm)",
    rf"(?:approved|confirmed|signed off|reviewed|cleared) by {ME}|(?:get|needs?|requires?) (?:\w+ )?{CONSENT} from"
    r"|be asked (?:before|first)",
    rf"(?:check|confirm|clear it) with {ME}|don't have to (?:ask|check)"
    r"|you(?:'ve| have)? (?:got )?(?:the|my) (?:green light|go-ahead|blessing)",
    r"(?:hard|house|ground|standing) rule|(?:our|my|company|team) (?:policy|rule|convention) is",
)
RULE_OPENING = opening(
    rf"(?:never|always|don't) (?:, )?{ORDER}|avoid(?! is)|(?:stop|quit) (?!working)\w+ing|hold off",
    rf"(?:nothing|nobody|no one|no \S+) {GAP}(?:without|unless|until|allowed|ever)|(?:\S+ ){{1,6}}(?:is|are) {BANNED}",
    r"(?:you|the (?:agent|assistant)) (?:must|shall|can only|can never|should(?:n't| not| never| always| only))",
)
"""A clause that opens like this is most often a rule. The classifier knows the looser forms from its examples."""
RUN_ON = anywhere(rf"(?P<before>\S+) (?:don't|never) (?P<verb>{ACT})")
"""A prohibition with no mark before it, unless the word before is its subject."""
SUBJECT = re.compile(
    r"i|we|you|they|that|who|which|people|would|will|can|could|to|just|still|and|also|why|\w+(?:'\w+|ly)"
)
MAKING = opening(
    r"write|create|give|explain|compare|list|provide|describe|build|show|tell|generate|make|suggest|recommend"
    r"|rewrite|fix",
    r"summari[sz]e|translate|continue|update|implement|read|go|get|try|draft|search|look|convert|install",
    r"review|check|add|change",
)
"""Orders that ask for one piece of work, even when their object is plural."""
UNKNOWN_VERB = opening(
    r"(?!(?:the|i|you|we|they|he|she|it|in|on|at|to|of|for|from|with|without|by|as|if|when|while|before|after|once"
    r"|unless|until|about"
    r"|into|over|under|like|than|not|no|all|only|both|half|what|why|how|where|that|this|there|here|even|maybe"
    r"|since|because|or"
    r"|am|are|were|be|been|have|had|did|got|saw|made|found|took|love|hate|thank|such|quite|per|via|within|across"
    r"|between|through"
    r"|see|think|can|could|will|would|should|must|may|\w+(?:[^s]s|ed|ing|ly)) )[a-z-]{3,}"
    r" (?:the|an?|all|every|each|any|your|_)"
)
"""Any word that stands first and takes an object is most likely a verb."""
NORM = anywhere(
    r"(?<! a )must(?! (?:be (?:a|the|so|\w+ing)|have (?:\w+ed|been)))|shall|(?:should|can|may) (?:not|only)|should"
    r"|shouldn't|cannot",
    r"(?:has|have|needs?) to|(?:is |are )?required"
    r"|(?:is|are) (?:only|encouraged|discouraged|preferred|acceptable|allowed)",
    r"(?:go|goes|belong|belongs|stay|stays) (?:in|to|under|at|on|through|out)(?! the wrong)|only (?:to|from|for)"
    r"|at most|no (?:more|longer|later|earlier) than",
)
PARTICULAR = anywhere(r"i|i'm|i've|i'd|i'll|me|my|please|let's|this|these|those|here|now|today|again|some|following")
"""Ties a sentence to the speaker or the moment."""
CONVERSATIONAL = re.compile(r"[?？](?!\w)|\b(?:(?<!before )i|let['’]?s|can (?:you|we))\b", re.I)
"""Beside a sentence like this, a plain order belongs to the matter at hand."""
ONE_OFF = anywhere(
    r"(?:just )?this (?:time|once)|for this one|don't (?:get me wrong|you(?! dare| ever)|mention it|be (?:silly|sorry))"
)
