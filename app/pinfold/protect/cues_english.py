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
_NOT_AN_ORDER = _words("""
    mind know knew think thought understand get got have had has worry care see saw seen been was were is are remember
    recall like want really even quite feel felt need agree believe bother heard did done gone made said told tried
    thanks a an the so too good great happy nice fun glad i you we it that this in on at again sure wanna seem matter
""")
_ORDER = rf"(?!{_NOT_AN_ORDER} )(?![a-z]+(?:[^e]ed|[^su]s|[^r]ing) )\w[\w-]*"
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
    r"(?:off[- ]limits|out of (?:bounds|scope)|forbidden|prohibited|banned|disallowed|frozen|read[- ]?only|a no[- ]go"
    r"|a no-no|sacred|untouchable|hands[- ]off|mandatory|compulsory|non-negotiable|confidential|off the table"
    r"|(?:not|never) (?:allowed|permitted|acceptable|to be \w+|yours to \w+|for you to \w+))"
)

FILLER = re.compile(
    r"(?:(?:ok|okay|oh|ah|so|and|but|also|then|now|please|kindly|just|hey|hi|yes|yeah|yep|well|alright|right|btw|fyi"
    r"|actually|again|seriously|really|simply|first|firstly|secondly|finally|lastly|additionally|plus|however|instead"
    r"|otherwise|absolutely|definitely|thanks|cool|great|good|dude|man|um|hmm|lol|by the way|whatever you do|ps) )*+"
)
CLAUSE_BREAK = re.compile(r" (?:[,;:()–—-]+|but|and(?= (?:never|always|don't|only|no|keep|avoid|make sure) )) ")
QUESTION = _opening(
    r"(?:what|why|how|where|who|which)(?:'s| (?:is|are|was|were|do|does|did|can|could|would|should|will|about|if|come"
    r"|don't|doesn't|isn't|can't|many|much))",
    r"(?:is|are|was|were|does|did|can|could|would|should|will|shall|have|has|isn't|aren't|shouldn't|doesn't|can't)"
    r" (?:i|you|we|it|they|there|this|that|he|she|the|my)",
    r"(?:do|don't|when (?:do|should|can|is)) (?:i|you|we|they)",
    r"i (?:wonder|was wondering)|i'm (?:wondering|curious)|any (?:idea|tips)",
)
TAG_QUESTION = re.compile(r" (?:, )?(?:ok|okay|got it|understood|alright|yeah|deal|clear|please|will you) \? $")
POLITE = re.compile(r"(?:can|could|would|will) (?:you|we) (?:please |maybe |just |also )*")
REQUEST = re.compile(
    r"(?:(?:i|we)(?:'d| would)? (?:also |really |just )?(?:want|need|like|expect|prefer|ask|require) (?:for )?(?:you|us) to"
    r"|(?:it's|it is) (?:\w+ )?(?:important|essential|crucial|vital|critical) (?:that (?:you|we)|to)"
    r"|(?:make sure|be sure|remember|be careful|take care|try) (?:to|you|that you)|let's) "
)
REPORTED = _anywhere(
    r"(?:he|she|they|it|who|docs?|readme|article|sign|error|label|book|people|someone|everyone"
    r"|(?:my|the|her|his) \w+) (?:\w+ )?(?:says?|said|told|tells|wrote|reads|used to say|claims?|warned|taught|advised)",
    r"(?:story|poem|song|essay|article|post|tweet|slogan|joke|book|movie|film) (?:about|called|titled|where|on why)",
)

STANDING = _anywhere(
    r"from (?:now|here|this point|today) (?:on|own|onwards?|forward|out)|from now(?= [,:])|henceforth|hereafter",
    r"(?:going|moving) forwards?(?! with)|until (?:further notice|(?:i|we) (?:say|tell you) otherwise|told otherwise)",
    r"for the (?:rest|remainder|duration) of (?:this|the|our) (?:chat|conversation|session|task|project|thread|job)",
    r"(?:for|throughout|during) (?:this|the|our) (?:whole|entire) (?:chat|conversation|session|task|project|thread)",
    rf"(?:in|for|with|to|of) (?:all|every|each|any) (?:of )?(?:your |future )+\w+|(?:every|each) (?:single )?{_REPLY}",
    r"under no circumstances?|under any circumstances?|on no account|at no point|no exceptions",
)
"""Says that something lasts. It makes a rule of anything but talk about oneself."""
LASTING = _anywhere(
    r"in (?:the )?future|next time|by default|at all times|no matter what|as a rule|for now|every time|each time",
    r"whenever|any ?time|always|never|ever|in general|in most cases|(?:where|when) (?:possible|applicable)|first $",
    r"(?:in|for|during|throughout) (?:this|our) (?:chat|conversation|session|repo|project|codebase|thread)",
)
"""Makes a rule of an order only."""
ABOUT_SELF = _opening(r"i(?:'ll|'m|'ve| will| am| have| think| guess| hope| plan| might| should| can| was| feel)")

RULE_OPENING = _opening(
    rf"(?:never|always|don't) (?:, )?{_ORDER}",
    r"never(?: ,)? ever|not to \w+|don't (?:even think|get (?:rid|clever|creative|fancy))|never (?:have|get) \w+",
    r"avoid|refrain|(?:stop|quit) (?!working)\w+ing|no more (?!questions)\w+|hands off|steer clear|hold off|keep (?:out|off|away)",
    r"stay (?:out|off|away|within|under|below|inside|in|on)|stick (?:to|with)|keep your hands",
    rf"leave {_GAP}(?:alone|untouched|as[- ]is|as (?:it is|they are)|be $|unchanged|intact|to me|enabled|on $)",
    r"only (?:ever \w+|use|touch|edit|modify|change|commit|push|send|reply|respond|answer|speak|write|read|work|run)",
    rf"(?:ask|ping|tell|warn|notify|consult|text|call|show|alert) (?:{_ME} |\w+ )?{_GAP}(?:before|first|beforehand|whenever)",
    rf"(?:check|confirm|clear|run) {_GAP}(?:with|by|past) \w+ {_GAP}(?:before|first)|confirm before|check (?:in )?before",
    rf"(?:wait|hold|pause|stop) {_GAP}(?:for (?:my|our|{_ME}|{_CONSENT})|until (?:i|we|you|\w+ (?:says|approves|confirms)))",
    rf"(?:call|address) me (?!at |on |back|when|if|tomorrow|later|crazy|a )\w+|refer to me|i go by|my pronouns",
    rf"(?:reply|respond|answer|speak|talk|write) (?:to me |back |only |everything )*(?:in )?{LANGUAGES}",
    rf"keep (?:\w+ ){{0,2}}{_REPLY}|keep (?:it|things|everything) (?:short|brief|concise|simple|formal|casual|under|below)",
    r"be (?:more |very )?(?:brief|concise|terse|blunt|direct|formal|succinct)|prefer (?!not)\S+|default to|treat \S+ .{0,60}as",
    r"act as|pretend (?:to be|you)|your (?:name|role|job) is",
    rf"(?:nothing|nobody|no one|no \S+(?: \S+){{0,3}}?) {_GAP}(?:without|unless|until|allowed|please|ever|whatsoever|may|should)",
    r"no (?!\w*thing)\w+ing (?!\w+ed )\S+",
    r"(?:you|the (?:agent|assistant)) (?:must|shall|may (?:not|only|never)|can only|can never|mustn't|are (?:not |never |only )?to)",
    rf"you (?:should |will |can )?(?:never|only ever) {_ORDER}|you (?:should|shouldn't|will) (?:not|only|always|ever)",
    r"i(?:'d| would) (?:rather|prefer|appreciate it) (?:if |that )?you|(?:i|we) (?:don't|never) want you",
    r"(?:i|we) (?:don't|never) want (?:any|to (?:see|hear|be asked))|i (?:hate|can't stand|dislike) (?:it )?when you",
    rf"(?:i'm|i am|we're|we are|(?:my|our) \w+ is) (?:a |an |strictly |severely |very |also |fully )*(?:{DIETS}|allergic)",
    r"(?:i'm|i am) (?:colou?r[- ]?blind|dyslexic|deaf|blind|pregnant|sober|in a wheelchair|hard of hearing)",
    r"(?:i|we) (?:don't|can't|never) (?:eat|drink)|(?:i|we|\w+) ha(?:ve|s) an? (?:\w+ ){1,2}(?:allergy|intolerance)",
    rf"i (?:keep|eat|only eat) {DIETS}|i use a (?:wheelchair|screen reader)",
)
"""A clause that opens like this is a rule."""
RULE_ANYWHERE = _anywhere(
    rf"without (?:my|our|\w+'s|explicit|prior|written) (?:\w+ )?{_CONSENT}",
    r"without (?:first )?(?:asking|checking with|telling|consulting|confirming with) (?:me|us|first)",
    r"(?:unless|until|only (?:if|when|after|once)) (?:i|we)(?:'ve| have)? (?:\w+ly )?"
    r"(?:say|said|tell|confirm|approve|ask|give|sign|ok|okay|allow|agree|review|request)(?:e?d)?",
    rf"(?:needs?|requires?|get|wait for|have) (?:my|our|\w+'s) (?:\w+ )?{_CONSENT}|unless (?:\w+ly )?(?:told|asked|instructed)",
    r"(?:ask|check with|confirm with|run it by) (?:me|us) (?:first|before)|go(?:es)? through me",
    rf"(?:is|are|stays?|remains?) (?:\w+ly |now |still )?{_BANNED}|off[- ]limits",
    r"(?:must|should|shall|may|can) (?:always|never)(?! (?:remember|find|seem|get|tell|count))|must (?:not|only)|mustn't",
    r"you(?:'re| are) (?:not |only |never )?(?:allowed|permitted|authori[sz]ed|cleared|free|forbidden) to",
    r"you (?:don't )?have (?:my |full )?permission|(?:don't|no) need to (?:ask|check with|confirm)",
    rf"(?:budget|limit|cap|ceiling|max|maximum) (?:\S+ ){{0,4}}?{_MONEY}",
    rf"{_MONEY} (?:\S+ ){{0,2}}?(?:tops|max|maximum|at most|or less|limit|cap|ceiling|is the (?:limit|max|cap|most))",
    rf"(?:no more than|at most|not exceed|nothing (?:over|above)|(?:keep|stay) {_GAP}(?:under|below|within)) {_MONEY}",
    r"(?:hard|golden|house|ground|standing|new|general) rule|(?:our|my|company|team) (?:policy|rule|convention) is",
    rf"(?<! i )(?<! we )(?<! you )(?<! they )(?<! that )(?<! who )(?<! which )(?<! people )(?<! would )(?<! i'd )(?<!'ll )"
    rf"(?<! will )(?<! i've )(?<! to )(?<!ly )(?<! just )(?<! still )(?<! and )(?:don't|never) {_ACT}",
)
ORDER_OF_CONDUCT = _opening(
    r"use|keep|follow|ensure|make sure|limit|restrict|cap|preserve|maintain|favou?r|prioriti[sz]e|target|adhere|conform",
    r"respect|cite|assume|escalate|redact|prefix|minimi[sz]e|cc|bcc|sign|spell|round|reuse|refuse|decline|only \w+",
)
"""Orders about how to work, rather than about what to make."""
GENERIC = _anywhere(
    r"instead of|rather than|, not|, never|all|every|each|any|anything|everything|only|exactly|at (?:most|least)",
    r"(?:before|after|when|while) (?:\w+ing|you|any|every|each)|unless|except|without|or (?:higher|later|newer)|per",
)
BARE_PLURAL = re.compile(r"\S+ (?!the |a |an |my |some |\d)(?:\S+ )?[a-z]{3,}(?<![sui])s ")
CONDITION = _opening(r"if|when|whenever|before|after|once|while|unless|for|in|on|during|every time|each time|any ?time")
HABIT = _opening(
    r"(?:when|before|after|while) (?:\w+ing|in doubt|unsure|you|an?|any|every|each)|whenever|every time|each time|any ?time",
    r"(?:if|when) (?:i (?:say|ask|type|send|write|give|paste)|the user|anything|anyone|someone|something|an?|in doubt|unsure)",
    r"if you(?:'re| are)? (?:ever|unsure|not sure|don't know|need to|get stuck)",
)
NORM = _anywhere(
    r"must|shall|(?:should|shouldn't|can|may|cannot|can't) (?:not|only)|should|shouldn't|cannot|(?:has|have|needs?) to",
    r"(?:is |are )?required|(?:is|are) (?:only|encouraged|discouraged|preferred|acceptable|allowed|permitted|fine)",
    r"(?:go|goes|belong|belongs|stay|stays) (?:in|to|under|at|on|through|out)|needs? (?:an? )?(?:\w+ )?(?:approval|review)",
    r"only $|at most|no (?:more|longer|later|earlier) than",
)
NORM_OPENING = _opening(
    r"no (?!idea|problem|worries|thanks|thank|way|luck|need|clue|rush|wait|i|it|that|this|the|you|we|not|no|just)\S+",
    r"(?:max|maximum|at most|up to) \d+|feel free|you (?:can|may|should|shouldn't|cannot|can't|have to|need to)",
    r"(?:i|we) (?:\w+ly )?prefer (?!to |the |that |one |an? )\S+|we (?:always|never|only|don't|use)",
    r"i (?:like|want) (?:my |all )?\w+s (?:in|to be|short|as|with)",
)
PARTICULAR = _anywhere(
    r"this|that's|these|those|here|i|i'm|i've|i'd|i'll|me|my|let's|again|now|today|tomorrow|yesterday|some|maybe|was|were",
    r"it's|so much|too|above|following",
)
"""Ties a sentence to the moment."""
ONE_OFF = _anywhere(
    r"(?:just )?this (?:time|once)|for this one|don't (?:get me wrong|you|mention it|be (?:silly|sorry))"
)
CHATTY = _opening(r"ok|okay|yes|yeah|yep|no ,|nope|alright|hmm+|now|so|well|sure|thanks|wait|actually")

ANNOUNCEMENT = _opening(
    r"(?:\S+ ){0,4}before (?:you|we) (?:go on|go further|go any further|continue|proceed|start|begin|carry on) [:,–—-]",
    r"(?:\S+ ){0,3}(?:rules?|constraints?|policy|guidelines?|conventions?|restrictions?|boundaries|preferences?|guardrails)"
    r" (?:(?:for|of|to|here|from) (?:\S+ ){0,4})?[:–—-]",
    r"(?:keep|bear) in mind|for (?:future reference|the record)|remember (?:[:,]|that)|standing (?:order|instruction)s?",
)
"""Whatever follows is meant to be kept."""
ASIDE = _opening(
    r"(?:one|1) (?:more|last|other) thing|another thing|important|note|nb|reminder|remember|heads[- ]up|critical|warning",
    r"just so you know|to be clear",
)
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
CHANGE = _anywhere(
    r"you (?:can|may|could)|go ahead|feel free|(?:fine|ok|okay|safe|free|good|allowed|clear) (?:to|now|again)|no longer",
    r"(?:is|are|it's|that's) (?:now|fine|ok|okay|allowed|open|over|unlocked|fair game|writable)|any ?more|after all",
    r"actually|instead|(?:confirm|approve|allow|authori[sz]e)d?|confirmed|never ?mind|forget|exception|this (?:time|once)",
    r"make (?:it|that)|raised?|bump(?:ed)?|lower(?:ed)?|increased?|back to|switch to|again $|now $|yes",
)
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
