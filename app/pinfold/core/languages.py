"""The cues of each language but English, for finding rules and for recall. Most are compiled at first use."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import cache

HIDDEN = "\ue000"
"""Stands for each character of inline code or of a quotation, whose words are not the user's own."""


@dataclass(frozen=True)
class Language:
    """Patterns for lower-case text without Latin accents. `^` is the start of a clause."""

    rule: str
    narration: str
    """Overrules a cue in its clause."""
    consent: str
    change: str
    withdrawal: str
    common: str = ""
    """Frequent words, which tell a language in the Latin script from English."""
    script: str = ""
    recall: dict[str, str] = field(default_factory=dict)
    """Patterns for text as it was typed, by the name that `with_english` takes."""


_AMOUNT = r".{0,30}\d"
_LANGUAGES = (
    Language(  # Spanish
        common="el los las que por para sin nunca siempre soy antes hasta una del mi es en de nada puedes ya solo"
        " y la su lo al con favor usa responde tengo mis",
        rule=r"^(?:nunca|jamas|siempre|evita|deja de|prohibido|nada de|llamame|tuteame|hablame|prefiero)\b"
        r"|^no (?:(?:me|le|les|lo|la|los|las|te|se) )*(?!tienes|sabes|puedes ver|es\b|estas|entiendes"
        r"|gracias)\w+(?:es|as|gas|ar|er|ir)\b"
        r"|^\w+[ae](?:me)? (?:siempre|solo|unicamente)\b"
        r"|\b(?:a partir de ahora|de ahora en adelante|desde ahora|en adelante"
        r"|sin (?:mi (?:permiso|aprobacion|confirmacion|autorizacion|visto)|preguntar|consultar|avisar)"
        r"|hasta que (?:yo|te|lo)"
        r"|(?:pregunta|avisa|consulta|pide|confirma)\w* .{0,30}(?:antes|primero)|no (?:debes|puedes|se toca|quiero que)"
        r"|solo lectura|esta prohibido|(?:soy|somos) (?:vegetarian|vegan|alergic|celiac|diabetic)|tienes permiso"
        rf"|(?:responde|contesta)\w* en |espera (?:mi|a que)|presupuesto{_AMOUNT}|como maximo|bajo ningun)",
        narration=r"^(?:nunca|siempre|jamas) (?:me |lo |se |le )?(?:he|ha|hemos|habia|fui|fue|es|esta|hay|pasa"
        r"|sale|da|falla|funciona|\w+(?:o|aba|ia|mos))\b|preocupes|hace falta",
        consent=r"permiso|aprob|confirm|autoriz|pregunt|hasta que",
        change=r"ya puedes|puedes|adelante|ya no|ahora|mejor|confirm",
        withdrawal=r"olvida (?:lo|eso|la regla)|ya puedes|ignora lo que|cambie de (?:idea|opinion)",
        recall={"remind": r"\b(?:recuérdame|recuerdas)\b", "me": r"\bmis?\b", "question": r"¿"},
    ),
    Language(  # French
        common="le les des ne pas jamais toujours je tu vous sans avant est et en de moi mon ma la une que du"
        " peux stp moi il faut rien aux sur pour",
        rule=r"^(?:ne (?:\S+ ){1,3}?|n'\S+ )(?:pas|jamais|rien|aucune?|plus|que)\b|^ne (?:pas|jamais|rien)\b"
        r"|^(?:jamais|toujours|evite[zr]?|arretez? de|interdi\w+|pas (?:de|d'\w+|touche)|appelle[- ]moi|tutoie"
        r"|vouvoie|je prefere)\b"
        r"|^(?!il|ca|on|elle|je|ce)\w+(?:e|ez|s)(?:-moi)? (?:toujours|uniquement|seulement|jamais)\b|^touche pas"
        r"|\b(?:desormais|dorenavant|a partir de maintenant|a l'avenir"
        r"|sans (?:mon (?:accord|autorisation|feu)|ma (?:permission"
        r"|validation|confirmation)|me (?:demander|prevenir|consulter))"
        r"|(?:demande|previens|prevenez)\S* .{0,30}(?:avant|d'abord)"
        r"|tant que je|lecture seule|est interdit|je suis (?:vegetarien|vegan|allergique|diabetique)"
        r"|tu (?:ne dois|dois toujours)"
        rf"|(?:reponds|repondez|parle)\S* en |attend(?:s|ez) (?:mon|ma|que je)|budget{_AMOUNT}|en aucun cas"
        r"|il ne faut (?:pas|jamais)|il faut toujours|tu as le droit)",
        narration=r"^(?:toujours (?:pas|rien|le|la)|pas d(?:e souci|e probleme|e quoi|'accord|'idee)|jamais vu)"
        r"|inquiet|^ne (?:marche|fonctionne)|hesite",
        consent=r"accord|autoris|permission|confirm|demande|feu vert|valid",
        change=r"tu peux|vous pouvez|vas-y|finalement|maintenant|plutot|confirm",
        withdrawal=r"oublie[zr]? (?:ce que|ca|la regle)|tu peux .{0,40}maintenant|change d'avis|laisse tomber",
        recall={
            "remind": r"\b(?:rappelle[sz]?-moi|te souviens|vous souvenez)\b",
            "me": r"\b(?:je|j'|mon|mes|ma(?= \w))\b",
        },
    ),
    Language(  # German
        common="der die das nicht nie niemals immer ich du bitte ohne und ist mich mir keine kein auf nur ab"
        " bevor nichts zu von den dem mit meine du bin",
        rule=r"^(?:nie|niemals|immer|keine?[nr]?|nichts|nur|vermeide|finger weg|nenn\w* mich|duze?|sieze?"
        r"|ich bevorzuge)\b"
        r"|^(?:losch|ander|schick|send|verwend|benutz|nutz|schreib|antwort|mach|fass|push|commit|gib|frag|sprich"
        r"|teil|kauf|buch"
        r"|install|erwahn|deploy|ruhr|uberschreib|halt|nimm|nenn|pruf|zeig|fuhr)\w* .{0,60}\b(?:nie|niemals|immer"
        r"|stets|nicht|nichts|keine?n?|nur)\b"
        r"|\b(?:ab (?:jetzt|sofort)|von (?:nun|jetzt) an|kunftig|in zukunft"
        r"|ohne (?:meine?|mich|ruckfrage|nachfrage|zu fragen)"
        r"|frag\w* .{0,30}(?:bevor|vorher|zuerst|erst)|bis ich"
        r"|(?:darfst|durfen|darf|sollst) .{0,50}(?:nicht|nie|nur|kein)|tabu|verboten"
        r"|schreibgeschutzt|ich bin (?:vegetari|vegan|allergi|diabeti)|antworte\w* .{0,12}auf |warte\w* auf mein"
        rf"|nicht (?:anfassen|loschen|andern|pushen)|budget{_AMOUNT}|hochstens|auf keinen fall|unter keinen)",
        narration=r"^(?:immer (?:noch|wieder)|keine? (?:ahnung|problem|sorge)"
        r"|nichts (?:passiert|geht|funktioniert)|nur (?:ein|kurz|so))",
        consent=r"erlaub|zustimm|freigabe|bestatig|frag|bis ich|darfst",
        change=r"du (?:kannst|darfst)|kannst du|jetzt|doch|nicht mehr|stattdessen|bestatig",
        withdrawal=r"vergiss,? (?:was|das|die regel)|(?:kannst|darfst) .{0,30}jetzt|gilt nicht mehr|anders uberlegt",
        recall={"remind": r"\b(?:erinnerst du|erinnere mich)\b", "me": r"\b(?:ich|mein\w{0,2})\b"},
    ),
    Language(  # Portuguese
        common="nao nunca sempre sem que para voce eu sou meu minha os uma em de antes ate pode agora da e"
        " proibido favor",
        rule=r"^(?:nunca|jamais|sempre|evite|pare de|proibido|nada de|me chame|prefiro)\b"
        r"|^nao (?:me |se )?(?!funciona|sei|consegue|esta|era|ha\b|precisa|importa|roda|abre|existe|parece"
        r"|tive)\w{2,}(?:[ea]|[aei]r)\b"
        r"|^\w+[ae] (?:sempre|apenas|somente)\b"
        r"|\b(?:a partir de agora|de agora em diante|daqui (?:pra|para|em) (?:a )?(?:frente|diante)"
        r"|sem (?:a )?(?:minha (?:permissao|autorizacao|aprovacao|confirmacao)"
        r"|(?:me )?(?:perguntar|avisar|consultar))|ate (?:que )?eu"
        r"|(?:pergunt|avis|confirm|consult)[ea]\S* .{0,30}(?:antes|primeiro)|voce nao (?:pode|deve)"
        r"|somente leitura|e proibido"
        r"|sou (?:vegetarian|vegan|alergic|celiac|diabetic)|respond[ae] em "
        rf"|(?:espere|aguarde) (?:o |a )?m(?:eu|inha)|orcamento{_AMOUNT}|no maximo)",
        narration=r"^(?:nunca|sempre) (?:me )?(?:fui|foi|vi|tive|quis|e|esta|da|\w+(?:ei|ou|ava|o|mos))\b|preocup",
        consent=r"permiss|autoriz|aprov|confirm|pergunt|ate eu",
        change=r"pode|agora|na verdade|confirm",
        withdrawal=r"esque[cç][ae] (?:o que|isso|a regra)|(?:ja|agora) pode|mudei de ideia",
        recall={"remind": r"\blembra\b", "me": r"\b(?:meu|minha)\b"},
    ),
    Language(  # Italian
        common="il non mai sempre senza che per sono prima di mio mia gli della una ora puoi la e in chiedimi rispondi",
        rule=r"^non (?:\w+(?:are|ere|ire|rre|[aei]r(?:mi|lo|la|li|le|gli|ne))|devi|puoi|voglio che)\b"
        r"|^(?:mai|evita|smetti\w* di|vietato|niente|chiamami|dammi del|preferisco)\b"
        r"|^\w+[aei] (?:sempre|solo|soltanto)\b"
        r"|\b(?:d'ora in (?:poi|avanti)|da (?:ora|adesso) in (?:poi|avanti)|senza (?:il mio|la mia|chieder|avvisar)"
        r"|(?:chiedi|avvisa)\w* .{0,30}prima|finche non|sola lettura|e vietato|non si tocca"
        r"|sono (?:vegetarian|vegan|allergic|celiac)"
        rf"|rispondi\w* in |aspetta (?:il mio|la mia|che)|budget{_AMOUNT}|al massimo|in nessun caso)",
        narration=r"^(?:mai (?:visto|stato|sentito)|niente (?:da|di)|(?:sono|era|funziona|va|da|come) )|preoccup",
        consent=r"permesso|autorizz|approv|conferm|chied|finche",
        change=r"puoi|ora|adesso|invece|anzi|conferm",
        withdrawal=r"dimentica (?:quello|cio|la regola)|(?:ora|adesso) puoi|cambiato idea|lascia (?:stare|perdere)",
        recall={"me": r"\bmi[oa]\b"},
    ),
    Language(  # Dutch
        common="het een niet nooit altijd ik je zonder geen mijn van voordat vanaf mag de en alleen niets maar",
        rule=r"^(?:nooit|altijd|geen|niets|alleen|vermijd|blijf (?:van|uit)|noem (?:me|mij)|handen af)\b"
        r"|^(?:verwijder|gebruik|stuur|wijzig|verander|raak|schrijf|antwoord|doe|push|commit|deel|koop|geef|vraag"
        r"|maak|zet|praat|mail)"
        r" .{0,60}\b(?:nooit|altijd|niet|niets|niks|geen|alleen)\b"
        r"|\b(?:vanaf nu|voortaan|zonder (?:mijn|(?:het )?(?:eerst )?te vragen|overleg)"
        r"|vraag .{0,30}(?:voordat|eerst)|tot(?:dat)? ik|(?:mag|mogen) .{0,50}(?:niet|nooit|alleen|geen)|verboden"
        r"|alleen-lezen"
        rf"|ik ben (?:vegetari|vegan|allergisch)|antwoord in het|wacht op mijn|budget{_AMOUNT}|maximaal|in geen geval)",
        narration=r"^(?:geen (?:idee|probleem|zorgen)|altijd al|niets (?:werkt|gebeurt))",
        consent=r"toestemming|akkoord|goedkeur|bevestig|vraag|totdat",
        change=r"je (?:mag|kunt|kan)|\bnu\b|toch|niet meer|bevestig",
        withdrawal=r"vergeet (?:wat|dat|die regel)|(?:mag|kunt) nu|geldt niet meer",
    ),
    Language(  # Russian
        script="[а-я]",
        rule=r"\b(?:не|всегда) (?:\w+ )?\w+(?:[аяуе]й|[аяуе]йте|ите|ьте)\b"
        r"|^(?:(?:никогда|ничего|никому) )*не \w+(?:и|ь)\b"
        r"|^всегда \w+[иь]\b|^\w+(?:й|и|йте|ите) (?:мне )?(?:всегда|только)\b"
        r"|^(?:избегай|перестань|называй меня|обращайся|никаких)"
        r"|\b(?:с этого момента|отныне|впредь|в дальнейшем|без мое(?:го|й)|без (?:спроса|подтверждения|разрешения)"
        r"|пока я не"
        r"|(?:спрашивай|спроси|предупреждай)\w*|нельзя|запрещ|только для чтения|я (?:вегетариан|веган)|у меня аллергия"
        rf"|отвечай|(?:жди|дождись) мое|бюджет{_AMOUNT}|ни в коем случае|не (?:больше|более|дороже) \d)",
        narration=r"волнуйся|переживай|беспокой|^(?:я|он|она|они|почему) (?:никогда|всегда|не|нельзя)",
        consent=r"разреш|подтвер|соглас|спр[ао]|пока я",
        change=r"можешь|можно|теперь|больше не|лучше|подтвержда",
        withdrawal=r"забудь|теперь мож|отменя[юе]|передумал",
        recall={"remind": r"\bнапомни\b", "me": r"\b(?:я|меня|мо[йяиеё]\w{0,2})\b"},
    ),
    Language(  # Japanese
        script="[ぁ-ヿ]",
        rule=r"ないで(?!す|し)|ないこと|ないように(?:して|お願|$)|禁止|厳禁|ては(?:いけ|なら|だめ|ダメ)"
        r"|ちゃ(?:だめ|ダメ)|[るす]な$|べからず"
        r"|(?:必ず|常に|いつも|毎回|今後|これから|以降|以後|絶対|前に).{0,60}(?:て|ください|下さい|こと"
        r"|お願い\w{0,4}|てね)$|読み取り専用|なくていい"
        rf"|(?:ベジタリアン|ヴィーガン|ビーガン)(?:です|なので|だ)|アレルギー(?:が|です)|予算{_AMOUNT}"
        r"|語で(?:答え|返|回答|話)|と呼んで|まで待",
        narration=r"心配しないで|気にしないで|(?:ですか|ますか)$",
        consent=r"許可|承認|確認",
        change=r"ていい|てもいい|でいい|大丈夫|やっぱり|変更|もう|承認",
        withdrawal=r"忘れて|撤回|取り消|解除|もう.{0,20}(?:ていい|てもいい)",
        recall={
            "remind": r"覚えて|思い出",
            "earlier": r"以前|さっき|先ほど|前に|言っ[たて]",
            "me": r"[私僕俺]|うちの",
            "self": r"[私僕俺]",
            "you": r"あなた",
            "advice": r"おすすめ|べき",
            "happened": r"[たっ]の?[か？]|でした",
            "question": r"か[。\s]*$",
        },
    ),
    Language(  # Chinese
        script="[一-鿿]",
        rule=r"不要(?!紧)|不准|不许|不許|不得(?!不|了)|禁止|严禁|嚴禁|请勿|請勿|切勿"
        r"|^(?:请|千万|你|先)?[别別](?![人的])|务必|務必|必须|必須"
        r"|从现在(?:开始|起)|從現在|今后|今後(?:请|請)|^以[后後]"
        r"|(?:始终|一律|永远|总是|每次.{0,10}都)(?:要|用|使用|先|保持|回)|一定要|只能|只读|只允许"
        r"|前.{0,6}(?:问我|問我|确认|確認)|未经|除非我|等我|我(?:吃素|是素食|不吃)|我对.{1,10}过敏"
        rf"|预算{_AMOUNT}|用.{{1,3}}[文语語]回[答复覆]|叫我|不能超过|没有我的|不可以",
        narration=r"担心|客气|[吗嗎呢]$|为什么|怎么|要不要|^[他她]",
        consent=r"同意|批准|确认|確認|许可|允许|问我|等我",
        change=r"可以|改成|改为|不用|确认|批准",
        withdrawal=r"忘[了掉记]我|现在可以|可以.{0,12}了|作废|撤销|收回|算了",
        recall={
            "remind": r"[记記]得",
            "earlier": r"之前|[刚剛]才|先前|前面|[说說][过過]|提到",
            "me": r"我",
            "self": r"我",
            "you": r"[你您]",
            "we": r"我[们們]",
            "advice": r"推荐|建议|应该",
            "happened": r"[了过過]",
            "question": r"[吗嗎呢][。\s]*$",
        },
    ),
    Language(  # Korean
        script="[가-힣]",
        rule=r"지 ?(?:마|말)|금지|면 안 ?[돼되됩]|(?:항상|반드시|앞으로|이제부터|지금부터|절대|매번|전에"
        r"|꼭).{0,60}(?:줘요?|세요|십시오|[해어아여]라?|것|봐)$"
        rf"|읽기 전용|채식주의자|비건|알레르기가|예산{_AMOUNT}|어로만? (?:대답|답|말)|불러 ?[줘주]|때까지"
        r"|허락 ?없이|승인 ?없이",
        narration=r"걱정|(?:나요|까요?)$",
        consent=r"허락|승인|확인|물어",
        change=r"도 (?:돼|됩|좋|괜찮)|이제|대신|바꿔|승인",
        withdrawal=r"잊어|취소|철회|이제 .{0,20}도 (?:돼|됩)",
        recall={"remind": r"기억", "earlier": r"아까|이전에"},
    ),
    Language(  # Arabic, Greek, Hebrew, Hindi and Thai: only their words for "don't" and "you may"
        script="[\u0370-\u03ff\u0590-\u06ff\u0900-\u097f\u0e00-\u0e7f]{2}",
        rule=r"^(?:لا ت|ممنوع|μην? |ποτέ μην? |אל ת|אסור)|(?:^| )मत |ห้าม|อย่า(?!ง)",
        narration=r"تقلق|ανησυχ|תדאג|चिंता|กังวล",
        consent=r"إذن|άδεια|אישור|अनुमति|อนุญาต",
        change=r"يمكنك|μπορείς|אפשר|सकते|ได้แล้ว",
        withdrawal=r"انس |ξέχνα|תשכח|भूल जा",
    ),
)
_ENGLISH = frozenset("the to of and you is it that for with this i my are be not on".split())  # noqa: SIM905
_COMMON = [(language, frozenset(language.common.split())) for language in _LANGUAGES if language.common]
_ALL_COMMON = frozenset().union(*(common for _, common in _COMMON)) - {"in", "e", "die", "per"}
_SCRIPTS = [(language, re.compile(language.script)) for language in _LANGUAGES if language.script]
_WORD = re.compile(r"(?<![\w./-])[\w']+(?![\w/]|\.\w)")
_ACCENT = re.compile(r"(?<=[a-z])[\u0300-\u036f]+")
_CLAUSE = re.compile(r"[,;:，；：、。！!¡()]|\.(?!\w)| - | (?:pero|mais|aber|mas|ma|maar|но|y|et|und|и) ")
_FILLER = re.compile(
    r"(?:(?:por favor|porfa|s'il (?:te|vous) plait|stp|svp|merci de|bitte|per favore|graag|alsjeblieft|пожалуйста"
    r"|ok|btw|vale"
    r"|y|et|und|e|en|и|ah|oye|surtout|also|tambien|ojo) )*"
)

HEADING = re.compile(
    r"\W*(?:\w+ ){0,2}(?:reglas?|normas|regles?|consignes|regeln?|regras?|regol[ae]|regels?|правил[ао]|规则|規則"
    r"|ルール|규칙)\W*:"
)
PASSING = re.compile(
    r"\b(?:todavia|aun no|por ahora|pas encore|pour (?:l'instant|le moment)|noch (?:nicht|kein)\w*|vorerst|ainda nao"
    r"|por enquanto|per ora|non ancora|nog niet|voorlopig|пока)\b|先[别別不]|暂时|暫時|まだ|아직"
)
"""Puts something off, rather than forbidding it for good."""
EXCEPTION = re.compile(
    r"(?:excepto|salvo|a menos que|sauf|a moins|ausser|es sei denn|exceto|a nao ser|tranne|a meno che|behalve"
    r"|tenzij|кроме)\b"
    r"|除非|除了|ただし|但し|단,|다만"
)

_compiled = cache(re.compile)


def with_english(cue: str, english: str) -> re.Pattern[str]:
    """A pattern for one of recall's cues in any language."""
    return re.compile("|".join([english, *filter(None, (language.recall.get(cue) for language in _LANGUAGES))]), re.I)


def fold(sentence: str) -> str:
    """People often leave accents out, so the cues have none."""
    sentence = sentence.lower().replace("’", "'").replace("ß", "ss").replace("\n", " ").replace(HIDDEN, "_")
    if sentence.isascii():
        return sentence
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", sentence)))


def candidates(folded: str) -> list[Language]:
    """The languages that a sentence may be in. Short sentences share their few common words with other languages."""
    if not folded.isascii():
        for language, script in _SCRIPTS:
            if script.search(folded):
                return [language]
    words = set(_WORD.findall(folded))
    english = len(words & _ENGLISH)
    if len(words & _ALL_COMMON) <= english and (english or all(map(str.isascii, words))):
        return []
    counts = [len(words & common) for _, common in _COMMON]
    least = max(min(1, max(counts)), max(counts) - 1)
    return [language for (language, _), count in zip(_COMMON, counts, strict=True) if count >= least]


def is_rule(folded: str, among: list[Language]) -> bool:
    if folded.endswith("?") or "¿" in folded:
        return False
    for part in _CLAUSE.split(folded):
        clause = _FILLER.sub("", part.strip(), count=1)
        if any(_compiled(language.rule).search(clause) for language in among) and not any(
            _compiled(language.narration).search(clause) for language in among
        ):
            return True
    return False


def asks_consent(folded: str) -> bool:
    return any(_compiled(language.consent).search(folded) for language in candidates(folded))


def changes(folded: str) -> bool:
    return any(_compiled(language.change).search(folded) for language in candidates(folded))


def withdraws(folded: str) -> bool:
    return any(_compiled(language.withdrawal).search(folded) for language in candidates(folded))
