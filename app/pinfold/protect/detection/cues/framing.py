"""What stands around an English rule: fillers, questions, announcements, exceptions and later changes."""

import re

from pinfold.protect.detection.cues.lexicon import CONSENT, GAP, anywhere, opening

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
_SET_OFF = r"(?::| [-–—]+) +(?=(?:\S+ ){2}\S)|, but +"  # in "Indent: four spaces", the first word is the subject
LEAD_IN = re.compile(
    rf"(?:(?:{_INTERJECTION}), +(?:and )?){{0,3}}(?:(?P<remark>{_FEW_WORDS})(?:{_SET_OFF}))?(?=\S)", re.I
)
"""What may stand before a sentence proper: interjections, and any few words set off by a colon, a dash or ", but".

The remark is told by its place and punctuation, not by its words. Matched in the text as typed, like `TAG_QUESTION`.
"""
TAG_QUESTION = re.compile(r",? (?:ok|okay|got it|understood|alright|yeah|deal|clear|please|will you) ?\?\Z", re.I)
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
ASIDE = opening(
    r"(?:(?:one|1) (?:more|last|other)|another) thing(?! i)|(?:quick |side )note"
    r"|(?:important|note|nb|reminder|critical) [:,-]|heads[- ]up|fyi",
    r"just so you know|to be clear",
)
AFTERTHOUGHT = opening(r"btw|by the way|also|(?:oh |ah )?(?:, )?and|ps|p.s")
RULES_HEADING = anywhere(
    r"rules?|constraints?|polic(?:y|ies)|guidelines?|conventions?|restrictions?|boundaries|preferences?|guardrails",
    r"don'ts|never|always|don't|avoid|forbidden|off[- ]limits|(?:keep|bear) in mind|remember|style|not allowed",
)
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
    r"(?:scratch|strike|forget|scrap|disregard) that|i take (?:that|it) back|changed my mind|change of plans?",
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
    r"make (?:it|that|the \w+) \S*\d\S*|raise|bump|lower|increase|(?:go |switch )?back to|switch to|make an exception",
    r"(?:\S+ ){1,5}(?:went|gone|goes) (?:up|down)|i \w+ \w+ (?:again|now) $",
)
"""Changes a rule, if the sentence is about the same thing."""
CORRECTION = re.compile(
    r" (?:(?:ok|okay|oh|no|wait|hm+|,) )*(?:actually|yes|correction|update [:,]|sorry)|.{0,200} (?:instead|now|again) $"
)
"""Makes an order a change, if it is about the same thing."""
WAITING = anywhere(r"until|wait|hold|yet|for now")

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
