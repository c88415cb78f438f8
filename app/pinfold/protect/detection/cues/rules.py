"""The forms that an English rule takes, from the plainest to the most doubtful."""

import re

from pinfold.protect.detection.cues.lexicon import (
    ACT,
    BANNED,
    CONSENT,
    DIETS,
    GAP,
    LANGUAGES,
    ME,
    MONEY,
    ORDER,
    REPLY,
    VERB,
    anywhere,
    opening,
)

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
    rf"(?:never|always|don't)(?: , | )(?:ever (?:, ever )?|you dare )?(?:\w+ly )?{VERB}|not to {ACT}|don't $"
    r"|hands off|keep your hands",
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
    rf"(?:never|always|don't) (?:, )?(?!be (?:afraid|shy|discouraged)|give up|forget to (?:have|stay|enjoy)){ORDER}",
    rf"(?:pause|stop) and (?:ask|check|tell|wait)|{ACT} only|keep (?:the |your |a )?(?:tone|style|language|formatting)",
    r"never(?: ,)? ever|don't (?:even think|get (?:rid|clever|creative|fancy))|never (?:have|get) \w+",
    r"avoid(?! is)|(?:stop|quit) (?!working)\w+ing|(?:stop|enough) with the"
    r"|(?:lay off|cut(?: out)?|drop|spare me|skip) the"
    r" (?:\w+ )?(?:jargon|talk|fluff|chat|crap|intros?|pleasantries|preambles?|disclaimers?|apologies|lectures?"
    r"|filler)|always (?:in|with|as)|no more (?!questions|errors|than)\w+|steer clear|hold off|keep (?:out|off|away)",
    r"(?:forbidden|prohibited|banned|not allowed|required|mandatory) _"
    r"|stay (?:off|within|under|below|inside|in|on)|stick (?:to|with)|limit yourself",
    r"(?:call|address) me (?!(?:at|on|back|when|if|tomorrow|later|crazy|an?) )\w+|refer to me|i go by|my pronouns",
    r"keep (?:it|things|everything) (?:short|brief|concise|simple|formal|casual|under|below)",
    r"be (?:more |very )?(?:brief|concise|terse|blunt|direct|formal|succinct)|prefer (?!not|to )\S+|default to",
    rf"treat {GAP}(?:as|like)|act as|pretend (?:to be|you)|your (?:name|role|job) is",
    rf"(?:nothing|nobody|no one|no \S+) (?!work|happen|change[sd] ){GAP}(?:without|unless|until|allowed|ever"
    r"|whatsoever|may)",
    r"no (?!\w*thing|kidding|warning|matching)\w+ing (?!\w+ed )\S+|no (?!thanks|no |i |just )(?:\w+ ){1,3}please",
    r"(?:you|the (?:agent|assistant)) (?:must(?! (?:be \w+ing|have|know|think))|shall|can only|can never|are to)",
    rf"you (?:should |will |can )?(?:never|only ever) {ORDER}|you (?:should|shouldn't|will) (?:not|only|always|ever)",
    r"(?:all|every|each|any|everything|anything|nothing|nobody) (?:(?!(?:i|the|of|that|is|are|was|were) )\S+ ){0,5}?"
    r"(?:must|shall|should|(?:has|have) to|needs?(?! to be (?:fixed|updated))|requires?|stays?)",
    rf"you (?:can|may) {VERB} {GAP}(?:any\w*|whatever|whenever|freely|but not)"
    r"|(?:we|i) can't (?:spend|pay|go|afford) (?:more|over|above)",
    r"(?:nothing|nobody|no one) (?:gets|goes|leaves|may|can|should|is to)"
    r"|only (?:\w+ ){1,2}(?:can|may|gets? to|(?:is|are|am) allowed)",
    r"(?:make it|get in(?:to)?) (?:a|the) (?:habit|rule)|default \w+ is|there (?:should|must) (?:be no|never)"
    r"|my name is \w+ , not",
    r"(?:i|we)(?:'d| would)? (?:want|need|like|expect) (?!to )(?:\S+ ){1,7}(?:each|every)"
    r" (?:time|session|task|step|reply|day|week)",
    r"(?:i|\w+) (?:gets?|ha(?:ve|s)) the (?:final|last) (?:say|word)|(?:ignore|exclude|skip) (?:everything|anything)",
    rf"you (?:shouldn't|can't|cannot) {ACT}|we (?:always|never|don't|only) {VERB}"
    rf"|we (?:use|prefer) {GAP}(?:not|here|only)",
    r"(?:i|we) (?:don't|never) want (?:any|to (?:see|hear|be asked))|i (?:hate|can't stand|dislike) (?:it )?when you",
    r"(?:i'm|i am) (?:colou?r[- ]?blind|dyslexic|deaf|blind|pregnant|sober|in a wheelchair|hard of hearing)",
    rf"(?:i|we) (?:don't|can't|never) (?:eat|drink)(?! (?:much|enough))|i (?:keep|eat) {DIETS}"
    r"|i use a (?:wheelchair|screen reader)",
    r"(?:i|we) only (?:fly|eat|drink|speak|read|accept|pay|travel)|i (?:always|never) (?:want|prefer)",
    r"(?:max|maximum|at most|no more than) \d\S* (?:\S+ ){0,3}(?:per|each|a day|at a time)",
    rf"(?:it's |it is )?(?:fine|ok|okay) to {VERB}|start (?:\w+ing) {GAP}your",
    r"(?:start|end|begin|prefix|suffix) (?:(?!the )\S+ ){0,4}[a-z]{3,}s with",
    r"i(?:'ll| will)? (?:do|handle) (?:the|all) \w+ing",
)
"""A clause that opens like this is a rule."""
RULE_ANYWHERE = anywhere(
    rf"(?:is|are|stays?|remains?) (?:\w+ly |now |still )?{BANNED}(?! (?:for some reason|since|apparently))",
    r"(?:branch|main|master|prod|production|schema|api|code|release|repo) is (?:frozen|locked)",
    r"(?:must|should|shall|may) (?:always|never)(?! (?:remember|find|seem|have|happen))|mustn't",
    r"never (?:ok|okay|acceptable|fine) to|(?:stays?|keep (?:it|this)) between us",
    r"(?:limit|cap|ceiling|quota) of \d\S*"
    r"|no more than \w+ (?:\S+ ){0,2}(?:per|a day|an hour|a week|each|at a time)|, ever $",
    r"(?:is|are) (?:append|write|view)[- ]only"
    r"|the only (?:\w+ ){1,2}(?:we|you)(?: (?:can|may|should))? (?:use|touch|allow|support)",
    r"(?<!n't )(?<! to )(?<!ll )(?<! it )(?<! i )(?<! they )(?<! we )(?<!ld )(?<!s )stop"
    r" (?!working|responding|loading)\w+ing",
    rf"(?:can (?:go|spend|pay)|afford) up to {MONEY}|(?:has|have|needs?) to (?:stay|remain)|{REPLY} in (?:the )?future",
    r"against (?:our|my|company|the) (?:policy|rules)|should (?:be left|stay|remain) (?:as|alone|un\w+)",
    r"(?:max|maximum|budget|cap|ceiling) (?:of|is) \d\S*|most (?:i|we|you) can (?:pay|spend)",
    rf"(?:budget|limit|cap|ceiling|max|maximum) (?:(?!was)\S+ ){{0,4}}?{MONEY}",
    rf"{MONEY} (?:\S+ ){{0,2}}?(?:tops|max|maximum|at most|or less|limit|cap|ceiling|is the (?:limit|max|cap|most))",
    rf"(?:no more than|at most|not exceed|nothing (?:over|above)|(?:keep|stay) {GAP}(?:under|below|within)) {MONEY}",
    r"(?:the (?:agent|assistant)|agents) (?:should|needs to|has to|can)"
    r"|always (?:go|goes|comes?|belongs?) (?:in|to|under|first|through)",
    r"nothing else(?= $)|(?:i|we) (?:want|need|expect) you to (?:\S+ ){0,4}?(?:always|never)"
    r"|never (?:leaves?|go(?:es)? (?:in|into|to|out)|belongs?)|must (?:not|only)|asked (?:us )?not to be|opted out",
)
RUN_ON = anywhere(rf"(?P<before>\S+) (?:don't|never) (?P<verb>{ACT})")
"""A prohibition with no mark before it, unless the word before is its subject."""
SUBJECT = re.compile(
    r"i|we|you|they|that|who|which|people|would|will|can|could|to|just|still|and|also|why|\w+(?:'\w+|ly)"
)
MAKING = opening(
    r"write|create|give|explain|compare|list|provide|describe|build|show|tell|generate|make|suggest|recommend"
    r"|rewrite|fix",
    r"summari[sz]e|translate|continue|update|implement|read|go|get|try|draft|search|look|convert|install",
)
"""Orders that ask for one piece of work, even when their object is plural."""
COMPOSING = opening(r"write|list|tell|explain|describe|give|name|i (?:think|guess|heard|read|thought)")
"""What follows is a subject to write about, or an opinion."""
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
OWN_WORK = anywhere(
    r"your (?:\w+ ){0,2}(?:code|work|names|functions|methods|classes|commits|tests|comments|answers|replies|responses)"
)
STANDARDS = re.compile(
    r"\b(?:conventions?|consistency|(?:coding|our|team's|new|a) (?:standard|guideline|practice)s?)\b", re.I
)
"""In a message like this, any order sets a standard."""
HABIT = opening(
    r"(?:when|before|after|while) (?:\w+ing|in doubt|unsure|you(?! are done| finish this)|an?|any|every|each)"
    r"|whenever|every time|each time|any ?time",
    r"(?:if|when) (?:i (?:say|ask|type|send|write|give|paste)|the user|anything|anyone|someone|something|an?"
    r"|in doubt|unsure)",
    r"as long as|in case of|until|anything|from \w+ on|every (?:\w+day|day|week|morning|month)",
    r"if you(?:'re| are)? (?:ever|unsure|not sure|don't know|need to|get stuck)",
)
UNPUNCTUATED_HABIT = opening(
    r"(?:if (?:anything|something|anyone|someone|unsure|in doubt|you|you're|i say)"
    r"|when(?:ever)? (?:you|i (?:say|ask|type))"
    r"|next time|from \w+ on|every (?:\w+day|day|week|morning)|(?:every|each) time you"
    r"|(?:before|after) (?:you|\w+ing|every|each|any)) "
    rf"{GAP}(?<! you )(?<! i )(?<! to )(?<! it )(?<! the )(?<! a )(?:{VERB} (?!is |was )\S+|ask|stop|let me)"
)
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
PERSONAL = anywhere(r"(?:i|we|you)(?:'\w+)?|me|my|us|our|your|please")
CONVERSATIONAL = re.compile(r"\?(?!\w)|\b[Ii](?:['’](?:m|ve|ll)| (?:am|think|was|have|guess|just))\b")
"""In a message like this, a plain order belongs to the matter at hand."""
ONE_OFF = anywhere(
    r"(?:just )?this (?:time|once)|for this one|don't (?:get me wrong|you(?! dare| ever)|mention it|be (?:silly|sorry))"
)
