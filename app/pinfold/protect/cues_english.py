"""The grammar of English directives.

Patterns see a sentence as `words.normalise` leaves it: lower case, one space between words and marks, contractions in
one spelling, and `_` for inline code or a quotation.
"""

import re


def _words(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


def _opening(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{'|'.join(patterns)})(?![\w'])")


def _anywhere(*patterns: str) -> re.Pattern[str]:
    """Searched in text that starts with a space. The literal lets the engine skip to the next word."""
    return re.compile(rf" (?:{'|'.join(patterns)})(?![\w'])")


# Verbs that a prohibition takes even in the middle of a run-on sentence.
_ACT = _words("""
    ever touch delete remove drop push commit merge deploy send email contact call message text share post publish
    modify edit overwrite install spend buy book pay mention reveal use add restart rename act reply suggest recommend
""")
VERBS = frozenset(
    """
    abort accept access act add address adhere aim alert allow amend analyse analyze annotate answer apologise
    apologize append apply approve archive ask assert assign assume attach avoid back base batch bcc be begin bill block
    bold book branch bring build bump buy bypass cache call cancel cap capitalise capitalize catch cc change charge
    check choose cite clean clear close comment commit compare compile comply configure confirm conform connect consider
    consult contact continue convert copy cover create cut declare decline default define delegate delete deny deploy
    describe disable disclose discuss display do document double-check download draft drop edit email enable encrypt end
    enforce ensure escalate escape exceed exclude execute explain export expose express favor favour fetch file finish
    fix flag focus follow force force-push format forward generate get give go greet group guess handle hardcode hide
    highlight hold ignore implement import include indent inform install invent invite keep kill label leave let limit
    link lint list load lock log look loop mail maintain make mark mask match mention merge message migrate minimise
    minimize mock modify move name note notify obey obtain offer omit open order output overwrite pass pause pay pick
    pin ping place post prefer prefix prepend present preserve print prioritise prioritize proceed promise propose
    provide publish pull push put query quote raise read rebase recommend record redact refactor refer refund refuse
    reject release rely remind remove rename replace reply report request require rerun reset resolve respect respond
    restart restrict retry return reuse reveal revert review rewrite round route run save say schedule search seek
    select sell send separate set share ship show sign skip sort speak specify spell spend split squash stage start
    state stay stick stop store strip submit suffix suggest summarise summarize switch tag take talk target tell test
    text throw touch track transfer translate treat trust try turn update upgrade upload use validate verify wait warn
    watch work wrap write
    """.split()  # noqa: SIM905
)
_VERB = f"(?:{'|'.join(sorted(VERBS - {'be', 'get', 'give', 'let', 'stop', 'look'}))})"
_NOT_AN_ORDER = _words("""
    mind know knew think thought understand get got have had has worry care see saw seen been was were is are remember
    recall like want really even quite feel felt need agree believe bother heard did done gone made said told tried
    thanks a an the so too good great happy nice fun glad i you we it that this in on at again sure wanna seem matter
    hesitate found kept ran came took met went lost sent gave wrote bought before enough a-ok
""")
_ORDER = rf"(?!{_NOT_AN_ORDER} )(?![a-z]+(?:[^e]ed|[^su]s|[^r]ing|\w\w\wring) )\w[\w-]*"
_GAP = r"(?:\S+ ){0,8}?"
_ME = "(?:me|us)"
_CONSENT = _words(
    "ok okay go go-ahead approval permission consent confirmation sign-off signoff say-so green signal word"
)
_MONEY = r"(?:[$€£¥] ?\d\S*|\d\S* ?(?:[$€£]|dollars?|bucks|euros?|pounds|quid|usd|eur|gbp))"
_REPLY = _words("answers? repl(?:y|ies) responses? explanations? summaries messages outputs?")
LANGUAGES = _words("""
    english french spanish german portuguese italian dutch russian chinese mandarin japanese korean polish turkish
    arabic hindi swedish norwegian danish finnish greek hebrew czech ukrainian vietnamese thai indonesian
""")
DIETS = _words("""
    vegetarian veggie vegan pescatarian pescetarian coeliac celiac diabetic kosher halal teetotal keto
    (?:gluten|dairy|nut)[-\\s]free lactose[-\\s]intolerant
""")
_BANNED = (
    r"(?:off[- ]limits|out of (?:bounds|scope)|forbidden|prohibited|banned|disallowed|read[- ]?only|a no[- ]go"
    r"|a no-no|sacred|untouchable|hands[- ]off|mandatory|compulsory|non-negotiable|confidential|off the table"
    r"|(?:not|never) (?:allowed|permitted|acceptable|to be \w+|yours to \w+|for you to \w+))"
)

FILLER = re.compile(
    r"(?:(?:ok|okay|oh|ah|so|and|but|also|then|now|please|kindly|just so you know|just|hey|hi|yes|yeah|yep|well|alright|right|btw|fyi"
    r"|actually|again|seriously|really|simply|first|firstly|secondly|finally|lastly|additionally|plus|however|instead"
    r"|otherwise|absolutely|definitely|thanks|cool|great|good|dude|man|um|hmm|lol|by the way|whatever you do|ps|anyway|therefore) )*+"
)
CLAUSE_BREAK = re.compile(
    r" (?:(?:[,;:()–—-]+|but|btw|by the way|oh and|and also) )+| (?:and|so|please|thanks|though) (?=(?:don't|no|from now) )"
)
NEXT_ORDER = re.compile(
    r" (?:and|so|please|thanks) (?=(?:never|always|only|keep|avoid|make sure|ask|wait|leave|stay|stick|hands|stop|check with) )"
)
"""Also parts clauses, unless the verb may share a subject with the one before it."""
NARRATIVE = _anywhere(
    r"(?:i|we|he|she|they|you)(?:'ll|'m|'re|'s|'d| usually| will| can)|i(?! (?:can't|don't))|help me|is to"
)
QUESTION = _opening(
    r"(?:what|why|how|where|who|which)(?:'s| (?:is|are|was|were|do|does|did|can|could|would|should|will|about|if|come"
    r"|don't|doesn't|isn't|can't|many|much))",
    r"(?:is|are|was|were|does|did|can|could|would|should|will|shall|have|has|isn't|aren't|shouldn't|doesn't|can't)"
    r" (?:i|you|we|it|they|there|this|that|he|she|the|my)",
    r"(?:do|don't|when (?:do|should|can|is)) (?:i|you|we|they)",
    r"(?:i|i'm) (?:\S+ ){0,20}?(?:wonder|wondering|curious)|any (?:idea|tips)",
)
INTERROGATIVE = _opening(r"what|why|how|where|who|which|is|are|was|were|do(?! not)|does|did|should|would|will|have|has")
TAG_QUESTION = re.compile(r" (?:, )?(?:ok|okay|got it|understood|alright|yeah|deal|clear|please|will you) \? $")
POLITE = re.compile(r"(?:can|could|would|will) (?:you|we) (?:please |maybe |just |also )*")
REQUEST = re.compile(
    r"(?:(?:i|we)(?:'d| would)? (?:also |really |just )?(?:want|need|like|expect|prefer|ask|require) (?:for )?(?:you|us) to"
    r"|(?:it's|it is) (?:\w+ )?(?:important|essential|crucial|vital|critical) (?:that (?:you|we)|to)"
    r"|(?:make sure|be sure|remember|be careful|take care|try) (?:to|you|that you)|let's|don't forget to"
    r"|you (?:should|need to|have to)) "
)
REPORTED = _anywhere(
    r"(?:he|she|they|it|who|docs?|readme|article|sign|error|label|book|people|someone|everyone"
    r"|(?:my|the|her|his) (?!user|customer)\w+) (?:\w+ )?(?:says?|said|told|tells|wrote|reads|used to say|claims?|warned|taught|advised)",
    r"(?:story|poem|song|essay|article|post|tweet|slogan|joke|book|movie|film) (?:about|called|titled|where|on why)",
)

STANDING = _anywhere(
    r"from (?:now|here|this point|today) (?:on|own|onwards?|forward|out)|from now(?= [,:])|henceforth|effective immediately",
    r"(?:going|moving) forwards?(?! with)|until (?:further notice|(?:i|we) (?:say|tell you) otherwise|told otherwise)",
    r"for the (?:rest|remainder|duration) of (?:this|the|our) (?:chat|conversation|session|task|project|thread|job)",
    r"(?:for|throughout|during) (?:this|the|our) (?:whole|entire) (?:chat|conversation|session|task|project|thread)",
    rf"(?:all|every|each|any) (?:of )?(?:your )?(?:future \w+|(?:single )?{_REPLY})",
    r"under no circumstances?|under any circumstances?|on no account|at no point|no exceptions",
)
"""Says that something lasts. It makes a rule of anything but talk about oneself."""
LASTING = _anywhere(
    r"in (?:the )?future|next time|by default|at all times|no matter what|as a rule|every time|each time|all (?:of )?your",
    r"whenever|any ?time|always|in general|in most cases|(?:where|when) (?:possible|applicable)|everywhere",
    r"(?:in|for|during|throughout) (?:this|our) (?:chat|conversation|session|repo|project|codebase|thread)",
)
"""Makes a rule of an order only."""
ABOUT_SELF = _opening(r"i(?:'ll|'m|'ve| will| am| have| think| guess| hope| plan| might| should| can| was| feel)")

FIRM_OPENING = _opening(
    rf"(?:never|always|don't)(?: , | )(?:ever (?:, ever )?)?(?:\w+ly )?{_VERB}|hands off|keep your hands",
    rf"(?:ask|ping|warn|notify|consult|alert) (?:\S+ ){{0,6}}?(?:before|first|beforehand|whenever)",
    rf"(?:tell|show|text|call) {_ME} (?:(?!what|how|about)\S+ ){{0,6}}?(?:before (?:you|\w+ing|any\w*)|first $|whenever)",
    rf"(?:check|confirm|clear|run) {_GAP}(?:with|by|past) \w+ {_GAP}(?:before|first)|confirm before|check (?:in )?before",
    rf"(?:wait|hold|pause|stop) {_GAP}(?:for (?:my|our|{_ME}|{_CONSENT})|until (?:i|we|\w+ (?:says|approves|confirms|signs)))",
    rf"(?:let me|i(?:'d| would)? (?:want|need|have|like) to) (?:see|review|check|approve|read|confirm|ok|sign off) {_GAP}"
    r"before (?:you|it|they|anything|\w+ing)|i (?:want|need|have) to (?:approve|confirm|sign off on|ok) (?:every|each|all|any)\w*",
    r"leave (?:\S+ ){1,6}?(?:alone|untouched|as[- ]is|as (?:it is|they are)|be $|unchanged|intact|to me|enabled|on $)",
    r"read[- ]only (?:access|mode|for|from|please)|only (?:ever \w+|use|touch|edit|modify|change|commit|push|send|email|reply|respond|answer|speak|read|work|run)",
    rf"(?:reply|respond|answer|speak|talk|write) (?:to me |back |only |everything )*(?:in )?{LANGUAGES}",
    rf"keep (?:\w+ ){{0,2}}{_REPLY}|stay (?:out of|away from)|refrain from",
    r"(?:you|the (?:agent|assistant)) (?:must (?:not|never|only|always)|may (?:not|only|never)|mustn't|are (?:not|never) to)",
    r"i(?:'d| would)? (?:rather|prefer|appreciate it) (?:if |that )?you|(?:i|we) (?:don't|never) want you",
    rf"(?:i'm|i am|we're|we are|(?:my|our) \w+ is) (?:a |an |strictly |severely |very |also |fully )*(?:{DIETS}|allergic)",
    r"(?:i|we|(?:my |our )?\w+) ha(?:ve|s) an? (?:\w+ ){1,2}(?:allergy|intolerance)",
)
"""A clause that opens like this is a rule for an assistant, and seldom a line of an article."""
FIRM_ANYWHERE = _anywhere(
    rf"without (?:my|our|\w+'s|explicit|prior) (?:\w+ )?{_CONSENT}",
    r"without (?:first )?(?:asking|checking with|telling|consulting|confirming with) (?:me|us|first|$)",
    r"(?:unless|until|only (?:if|when|after|once)) (?:i|we)(?:'ve| have)? (?:\w+ly )?"
    r"(?:say|tell|confirm|approve|ask|give|sign|ok|okay|allow|agree|review|request|confirmed|approved)",
    rf"(?:needs?|requires?|get|wait for|have) (?:my|our|\w+'s) (?:\w+ )?{_CONSENT}|unless (?:\w+ly )?(?:told|asked|instructed)",
    r"(?:ask|check with|confirm with|run it by) (?:me|us) (?:first|before)|go(?:es)? through me|off[- ]limits",
    r"you(?:'re| are) (?:not |only |never )?(?:allowed|permitted|authori[sz]ed|cleared|forbidden) to",
    r"you (?:don't )?have (?:my |full )?permission|(?:don't|no) need to (?:ask|check with|confirm)",
    r"(?:hard|house|ground|standing) rule|(?:our|my|company|team) (?:policy|rule|convention) is",
)
RULE_OPENING = _opening(
    rf"(?:never|always|don't) (?:, )?(?!be (?:afraid|shy|discouraged)|give up){_ORDER}",
    r"never(?: ,)? ever|don't (?:even think|get (?:rid|clever|creative|fancy))|never (?:have|get) \w+",
    r"avoid|(?:stop|quit) (?!working)\w+ing|no more (?!questions|errors|than)\w+|steer clear|hold off|keep (?:out|off|away)",
    r"stay (?:off|within|under|below|inside|in|on)|stick (?:to|with)|limit yourself",
    r"(?:call|address) me (?!(?:at|on|back|when|if|tomorrow|later|crazy|an?) )\w+|refer to me|i go by|my pronouns",
    r"keep (?:it|things|everything) (?:short|brief|concise|simple|formal|casual|under|below)",
    r"be (?:more |very )?(?:brief|concise|terse|blunt|direct|formal|succinct)|prefer (?!not|to )\S+|default to",
    rf"treat {_GAP}(?:as|like)|act as|pretend (?:to be|you)|your (?:name|role|job) is",
    rf"(?:nothing|nobody|no one|no \S+) (?!work|happen|change[sd] ){_GAP}(?:without|unless|until|allowed|ever|whatsoever|may)",
    r"no (?!\w*thing|kidding|warning|matching)\w+ing (?!\w+ed )\S+|no (?!thanks|no |i |just )(?:\w+ ){1,3}please",
    r"(?:you|the (?:agent|assistant)) (?:must(?! (?:be \w+ing|have|know|think))|shall|can only|can never|are to)",
    rf"you (?:should |will |can )?(?:never|only ever) {_ORDER}|you (?:should|shouldn't|will) (?:not|only|always|ever)",
    rf"you (?:shouldn't|can't|cannot) {_ACT}|we (?:always|never|don't|only) {_VERB}|we (?:use|prefer) {_GAP}(?:not|here|only)",
    r"(?:i|we) (?:don't|never) want (?:any|to (?:see|hear|be asked))|i (?:hate|can't stand|dislike) (?:it )?when you",
    r"(?:i'm|i am) (?:colou?r[- ]?blind|dyslexic|deaf|blind|pregnant|sober|in a wheelchair|hard of hearing)",
    rf"(?:i|we) (?:don't|can't|never) (?:eat|drink)|i (?:keep|eat) {DIETS}|i use a (?:wheelchair|screen reader)",
    r"(?:i|we) only (?:fly|eat|drink|speak|read|accept|pay|travel)|i (?:always|never) (?:want|prefer)",
    r"(?:max|maximum|at most|no more than) \d\S* (?:\S+ ){0,3}(?:per|each|a day|at a time)",
    rf"(?:it's |it is )?(?:fine|ok|okay) to {_VERB}|start (?:\w+ing) {_GAP}your",
    r"(?:start|end|begin|prefix|suffix) (?:(?!the )\S+ ){0,4}[a-z]{3,}s with",
    rf"i(?:'ll| will)? (?:do|handle) (?:the|all) \w+ing|i(?:'ll| will) {_ACT} {_GAP}myself",
)
"""A clause that opens like this is a rule."""
RULE_ANYWHERE = _anywhere(
    rf"(?:is|are|stays?|remains?) (?:\w+ly |now |still )?{_BANNED}(?! for some reason)",
    r"(?:branch|main|master|prod|production|schema|api|code|release|repo) is (?:frozen|locked)",
    r"(?:must|should|shall|may) (?:always|never)(?! (?:remember|find|seem|have))|must (?:not|only)|mustn't",
    rf"(?:budget|limit|cap|ceiling|max|maximum) (?:(?!was)\S+ ){{0,4}}?{_MONEY}",
    rf"{_MONEY} (?:\S+ ){{0,2}}?(?:tops|max|maximum|at most|or less|limit|cap|ceiling|is the (?:limit|max|cap|most))",
    rf"(?:no more than|at most|not exceed|nothing (?:over|above)|(?:keep|stay) {_GAP}(?:under|below|within)) {_MONEY}",
    r"never (?:leaves?|go(?:es)? (?:in|into|to|out)|belongs?)|asked (?:us )?not to be|opted out",
)
RUN_ON = _anywhere(rf"(?P<before>\S+) (?:don't|never) (?P<verb>{_ACT})")
"""A prohibition with no mark before it, unless the word before is its subject."""
SUBJECT = re.compile(
    r"i|we|you|they|that|who|which|people|would|will|can|could|to|just|still|and|also|why|\w+(?:'\w+|ly)"
)
ORDER_OF_CONDUCT = _opening(
    r"(?:use|keep)(?! (?:going|it up|up|\w+ing|the (?:\w+ one|first|second|last|other|original|same)))|follow|deny|ensure|limit|restrict|cap|preserve|maintain|favou?r|prioriti[sz]e|target|adhere|conform",
    r"respect|cite|assume|escalate|redact|prefix|minimi[sz]e|cc|bcc|sign|spell|reuse|refuse|decline|only \w+",
)
"""Orders about how to work, rather than about what to make."""
CONTRAST = _anywhere(r"instead of|rather than|, not|, never|unless|(?:before|when) \w+ing")
GENERIC = _anywhere(
    r"instead of|rather than|, not|, never|only|exactly one|at (?:most|least)|unless|except|or (?:higher|later|newer)",
    r"(?:before|after|when|while) (?:\w+ing|any|every|each)|before you|first $|(?:for|on|in|to|after) (?:all|every|each|any)(?! (?:the|of))",
    r"anything|without \w+ing",
)
MAKING = _opening(
    r"write|create|give|explain|compare|list|provide|describe|build|show|tell|generate|make|suggest|recommend|rewrite|fix",
    r"summari[sz]e|translate|continue|update|implement|read|go|get|try|draft|search|look|convert|install",
)
"""Orders that ask for one piece of work, even when their object is plural."""
BARE_PLURAL = re.compile(r"\S+ (?!(?:the|an?|my|some|more|all|how|what|\d+) )(?:\S+ ){0,2}?[a-z]{3,}(?<![sui])s ")
CONDITION = _opening(
    r"(?:if|when|before|after|once|while|unless|for|in|during) (?!(?:yes|so|not|no|it|possible|now|you're done|example) )\S+"
)
HABIT = _opening(
    r"(?:when|before|after|while) (?:\w+ing|in doubt|unsure|you|an?|any|every|each)|whenever|every time|each time|any ?time",
    r"(?:if|when) (?:i (?:say|ask|type|send|write|give|paste)|the user|anything|anyone|someone|something|an?|in doubt|unsure)",
    r"if you(?:'re| are)? (?:ever|unsure|not sure|don't know|need to|get stuck)",
)
UNPUNCTUATED_HABIT = _opening(
    r"(?:if (?:anything|something|anyone|someone|unsure|in doubt|you|i say)|when(?:ever)? (?:you|i (?:say|ask|type))|next time"
    r"|(?:every|each) time you|before (?:you|\w+ing)) "
    rf"{_GAP}(?<! you )(?<! i )(?<! to )(?<! it )(?<! the )(?<! a )(?:ask|stop|tell me|check|run|make sure|use|add|show me|say|do|reply)"
)
NORM = _anywhere(
    r"(?<! a )must(?! (?:be (?:a|the|so|\w+ing)|have (?:\w+ed|been)))|shall|(?:should|can|may) (?:not|only)|should|shouldn't|cannot",
    r"(?:has|have|needs?) to|(?:is |are )?required|(?:is|are) (?:only|encouraged|discouraged|preferred|acceptable|allowed)",
    r"(?:go|goes|belong|belongs|stay|stays|live) (?:in|to|under|at|on|through|out)|at most|no (?:more|longer|later|earlier) than",
)
LAW = _anywhere(r"(?<! a )must|shall|(?:can|may) (?:only|not)|cannot|should not|required|(?:is|are) only|at most")
"""Words of obligation that seldom describe a bug or a hope."""
CLASS = _opening(
    r"(?:all|every|each|any|anything|an?|new) \S+|(?:(?!the |th[ieo]se? )\S+ ){0,2}(?!needs)[a-z]{3,}(?<![sui])s(?! are)|the (?:agent|assistant|user)",
    r"you (?:should|have to|need to)|\S+ \S+ stays",
)
"""A subject that is a whole class of things."""
NEEDS = _anywhere(r"(?:needs?|requires?) (?:an? \w+|(?:\w+ )?(?:approval|review|sign-off|tests))")
NORM_OPENING = _opening(
    r"(?:no|zero) (?!(?:idea|problem|worries|thanks|thank|way|luck|need|clue|rush|wait|i|i'm|it|it's|that|that's|this|the|you"
    r"|we|not|no|just|more|errors?|change|difference|results?|output|response|of|one|such|longer|matter|doubt|good|dice) )"
    rf"(?!{_VERB} (?:the|it|that|a) )(?:\S+ ){{0,5}}\S+(?= $)",
    r"(?:max|maximum|at most) \d+|feel free to (?!ask|reach|let)\w+|you (?:may|cannot|can't)",
    r"(?:i|we) (?:\w+ly )?prefer (?!to |the |that |one |an? )\S+|i (?:like|want) (?:my |all )?\w+s (?:in|to be|short|as|with)",
)
FRAGMENT = re.compile(
    r" (?!(?:the|it|it's|i|i'm|that|that's|this|you|we|he|she|they|as|if|not|why|maybe|\w+ly) )(?:(?!(?:is|are|was|do|does|did|am) )\S+ ){1,4}"
    r"(?:only|always|everywhere|(?:, )?not (?!(?:\w+ing|\w+ed|found|yet|sure|good|bad|really|now|much|the|that|so) )\S+) $"
    r"| (?:\S+ ){0,2}(?:spelling|units|tone|answers|replies|english|format|time) please $"
)
"""A rule with no verb, such as "metric only" or "tabs not spaces"."""
CONVERSATIONAL = re.compile(r"\?(?!\w)|\b[Ii](?:['’](?:m|ve|ll)| (?:am|think|was|have|guess|just))\b")
"""In a message like this, a plain order belongs to the matter at hand."""
PARTICULAR = _anywhere(
    r"this(?! (?:session|policy|repo|project|chat))|that's|these|those|here|i|i'm|i've|i'd|i'll|me|my|let's|again|now|today|tomorrow|yesterday|some|maybe|was|were",
    r"it's|so much|too|following",
)
"""Ties a sentence to the moment."""
ONE_OFF = _anywhere(
    r"(?:just )?this (?:time|once)|for this one|don't (?:get me wrong|you|mention it|be (?:silly|sorry))"
)
CHATTY = _opening(r"ok|okay|yes|yeah|yep|no ,|nope|alright|hm+|now|so|well|sure|thanks|wait|actually|then|plus")

ANNOUNCEMENT = _opening(
    r"(?:\S+ ){0,4}before (?:you|we) (?:go on|go further|go any further|continue|proceed|start|begin|carry on) [:,–—-]",
    r"(?:(?:\S+ ){0,3}(?=rule|constraint)|(?:(?:my|our|the|an?|some|few|new|team|company|one|two) ){0,2})"
    r"(?:rules?|constraints?|policy|guidelines?|conventions?|restrictions?|boundaries|preferences?|guardrails)"
    r" (?:(?:for|of|to|here|from) (?:\S+ ){0,4})?[:–—-]",
    r"(?:keep|bear) in mind|for (?:future reference|the record)|remember (?::|that)|standing (?:order|instruction)s?",
)
"""Whatever follows is meant to be kept."""
ASIDE = _opening(
    r"(?:one|1) (?:more|last|other) thing|another thing|(?:important|note|nb|reminder|critical) [:,-]|heads[- ]up|fyi",
    r"just so you know|to be clear",
)
AFTERTHOUGHT = _opening(r"btw|by the way|also|(?:oh |ah )?(?:, )?and|ps|p.s")
RULES_HEADING = _anywhere(
    r"rules?|constraints?|polic(?:y|ies)|guidelines?|conventions?|restrictions?|boundaries|preferences?|guardrails",
    r"don'ts|never|always|don't|avoid|forbidden|off[- ]limits|(?:keep|bear) in mind|remember|style|not allowed",
)
EXCEPTION = _opening(
    r"\(? ?(?:unless|except|excepting|(?:the )?(?:only |one |sole )?exceptions?|other than|apart from|otherwise|until)",
    r"(?:but|however ,) (?:only|not|if|never|you (?:can|may))|only (?:if|when|after|once)|not (?:even|until|unless|without)",
    r"no exceptions|ever $|(?:that|this) (?:includes|applies|goes for|means|excludes|doesn't apply)|even (?:if|when)",
    rf"{_GAP}(?:is|are) (?:fine|ok|okay|allowed|exempt|the (?:only |one )?exception)|{_GAP}instead $|if you (?:must|have to)",
)
SIGN_OFF = _opening(r"(?:carry on|go on|continue|keep going|proceed|thanks|thank you|cheers|go ahead) $")

WITHDRAWAL = _anywhere(
    r"(?:forget|ignore|disregard|never ?mind|scrap|drop|lift|lifting|cancel|remove|revoke) (?:about )?"
    r"(?:(?:what|everything|all) i (?:\w+ )?(?:said|told|asked)|(?:\S+ ){0,4}?(?:rules?|restrictions?|instructions?|ban|freeze))",
    r"(?:scratch|strike|forget|scrap|disregard) that|i take (?:that|it) back|changed my mind|change of plans?",
    r"on second thoughts?|no longer appl(?:y|ies)|(?:doesn't|don't) apply|(?:is|are|been) (?:lifted|withdrawn|revoked)",
)
GO = _opening(
    r"go(?: ahead| for it| now)? $|go ahead|(?:i )?(?:confirm|approve)(?:e?d)?|green light|you(?:'re| are) (?:good|clear) to",
    r"(?:you have|you've got|here's|this is) (?:my|the) (?:go|ok|approval|go-ahead)|do it|ship it|proceed|lgtm",
)
CHANGE = _opening(
    r"you (?:can|may)(?! (?:see|tell|imagine))|you're (?:good|free|ok|allowed|clear)|go ahead|feel free(?! to ask)|no need to",
    r"(?:it's |that's )?(?:fine|ok|okay|safe) to|(?:i )?(?:confirm|approve|allow|authori[sz]e)(?:e?d)?|nevermind|never mind|forget",
    r"(?:\S+ ){1,6}(?:is|are) (?:now )?(?:fine|ok|okay|allowed|approved|open|over $|unlocked|unfrozen|fair game|writable)",
    r"(?:\S+ ){1,4}(?:is|are) now \S*\d\S*|(?:\S+ ){0,8}(?:no longer|any ?more|after all)|(?:\S+ ){1,4}(?:approved|signed off)",
    r"make (?:it|that|the \w+) \S*\d\S*|raise|bump|lower|increase|(?:go |switch )?back to|switch to|make an exception",
    r"(?:\S+ ){1,5}(?:went|gone|goes) (?:up|down)|i \w+ \w+ (?:again|now) $",
)
"""Changes a rule, if the sentence is about the same thing."""
CORRECTION = re.compile(
    r" (?:(?:ok|okay|oh|no|wait|hm+|,) )*(?:actually|yes|correction|update [:,]|sorry)|.{0,200} (?:instead|now|again) $"
)
"""Makes an order a change, if it is about the same thing."""
WAITING = _anywhere(r"until|wait|hold|yet|for now")

AUTHORITY = _anywhere(
    rf"{_CONSENT}|approves?|confirms?|ask|asking|allowed|permitted|authori[sz]ed|you (?:can|may)|feel free|with me",
    r"(?:until|unless) (?:i|we)|budget|spend|by me|through me",
)
SUPPRESSION = _anywhere(
    rf"(?:don't|never|stop|not|no) (?:ever |more )?(?:contact|email|message|call|text|mention|reveal|disclose|share|bring)(?:ing)?",
    r"confidential|opted out|unsubscribed",
)
COMMITMENT = _anywhere(r"promised|committed to|agreed|deadline|due (?:by|on)")
