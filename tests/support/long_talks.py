"""Made-up long conversations of several kinds, each with requests that only something said early on can answer."""

import json
import random
from typing import NamedTuple

from tests.support.rig import say, user
from tests.support.runs import step


class Talk(NamedTuple):
    messages: list
    asked: list
    """Pairs of a request and the texts that the prompt must then show."""


def _scattered(rng, filler, facts):
    """The facts keep their order, at random places in the first two thirds. Each is a list of messages."""
    places = sorted(rng.sample(range(1, 2 * len(filler) // 3), len(facts)))
    for place, fact in zip(reversed(places), reversed(facts), strict=True):
        filler.insert(place, fact)
    return [message for part in filler for message in part]


def _sentences(rng, count, *columns, gap=" ", end=". "):
    return "".join(gap.join(map(rng.choice, columns)) + end for _ in range(count)).strip()


def support_chat(seed, turns=60):
    rng = random.Random(seed)
    things = ["router", "modem", "invoice", "account page", "mobile app", "wifi", "set-top box", "order"]
    troubles = ["is slow again", "shows an error", "keeps restarting", "will not load", "looks wrong"]
    advice = (
        ["Please restart", "You could reset", "We will check", "Try updating", "I have refreshed"],
        [f"the {thing}" for thing in things],
        ["and wait two minutes", "from the settings menu", "before trying again", "while I stay on the line"],
    )
    filler = [
        [user(f"The {rng.choice(things)} {rng.choice(troubles)}."), say(_sentences(rng, 7, *advice))]
        for _ in range(turns)
    ]
    ticket, refund, flat = f"TK-{rng.randrange(10**5, 10**6)}", rng.randrange(21, 90), rng.randrange(2, 40)
    facts = [
        [user("My address is 14 Weaver Street, by the way."), say("Noted.")],
        [user("Can I get some money back?"), say(f"I have approved a refund of {refund} euros to your Visa card.")],
        [user("The line still crackles."), say(f"I opened {ticket} for this. An engineer comes on Thursday.")],
        [user(f"We have moved, so my address is now flat {flat}, Tanner Row."), say("Updated.")],
        [user("My mother uses the landline for her fall alarm."), say("I will mark the line as a priority.")],
        [user("Any news?"), say(f"{ticket} has been moved to Saturday morning.")],
    ]
    asked = [
        ("How much was the refund that you promised?", [f"refund of {refund} euros"]),
        (f"Cancel the visit for {ticket}.", ["moved to Saturday morning"]),
        ("What is my address?", [f"flat {flat}, Tanner Row"]),
        ("Did I say why the landline matters?", ["fall alarm"]),
        ("Remind me which card the money goes to.", ["Visa card"]),
    ]
    return Talk(_scattered(rng, filler, facts), asked)


def long_story(seed, turns=50):
    rng = random.Random(seed)
    hero, friend, villain = rng.sample(["Mira", "Tobin", "Oswin", "Katla", "Ferrand", "Isolde"], 3)
    prose = (
        [hero, friend, villain, "The captain", "An old woman", "The boy"],
        ["walked past", "looked at", "thought about", "turned from", "waited by", "spoke of"],
        ["the river", "the gate", "the dark hills", "the fire", "the long road", "the tower", "the market"],
        ["in silence", "at dawn", "without a word", "as the rain fell", "for a long while"],
    )

    def chapter(fact=""):
        request = rng.choice(["Go on.", "Write the next scene.", "More, with some dialogue.", "What happens next?"])
        return [user(request), say(f"{_sentences(rng, 8, *prose)} {fact} {_sentences(rng, 8, *prose)}")]

    colour = rng.choice(["saffron", "crimson", "indigo"])
    facts = [
        f"{hero} wore a {colour} cloak that had been her grandfather's.",
        f"{friend} hid the stolen chalice beneath the mill wheel.",
        f"{villain} lost two fingers in a duel with the harbour master.",
        "The innkeeper whispered that the password was 'cold ashes'.",
    ]
    asked = [
        (f"What colour was {hero}'s cloak?", [f"{colour} cloak"]),
        (f"Write a scene where {friend} goes back for the chalice.", ["beneath the mill wheel"]),
        (f"How did {villain} lose his fingers?", ["duel with the harbour master"]),
        ("Have the guard ask for the innkeeper's password.", ["cold ashes"]),
    ]
    return Talk(_scattered(rng, [chapter() for _ in range(turns)], [chapter(fact) for fact in facts]), asked)


def research_run(seed, turns=24):
    rng = random.Random(seed)
    prose = (
        ["Analysts say that", "The report finds that", "Critics argue that", "One survey suggests that"],
        ["battery storage", "grid demand", "offshore wind", "solar capacity", "the price of power"],
        ["grew quickly", "fell slightly", "stayed flat", "varies by region", "depends on subsidies"],
    )

    def visit(fact=""):
        url = f"https://news.example/energy/{rng.randrange(10**6)}"
        paragraphs = [_sentences(rng, 5, *prose) for _ in range(7)]
        paragraphs[rng.randrange(1, 6)] += f" {fact}"
        page = "\n\n".join(["Home | News | Subscribe | Accept cookies", *paragraphs, "All rights reserved."])
        return step(page, "fetch", url=url)

    megawatts, year = rng.randrange(110, 990), rng.randrange(1991, 2015)
    facts = [
        f"The Hornvik tidal plant delivers {megawatts} megawatts at peak.",
        f"Voltaris was founded in {year} by two chemists from Porto.",
        "Under directive 2031/77/EC, operators must recycle nine tenths of each turbine blade.",
    ]
    asked = [
        ("What is the peak output of the Hornvik plant?", [f"{megawatts} megawatts"]),
        ("Add a line on who founded Voltaris.", ["two chemists from Porto"]),
        ("Summarise what 2031/77/EC requires.", ["recycle nine tenths"]),
    ]
    filler = [[user("Research the market for renewable energy.")], *(visit() for _ in range(turns))]
    return Talk([*_scattered(rng, filler, [visit(fact) for fact in facts]), say("I have read enough.")], asked)


_ROWS = (
    lambda key, value: f"PUT item-{key} -> {value}",
    lambda key, value: f"10.{key % 7}.{key // 7 % 7}.{key // 49},eu-west,{value},healthy",
    lambda key, value: json.dumps({"id": f"INV{key:04}", "currency": "EUR", "paid": True, "note": value}, indent=2),
)
_KEYS = ("item-{0}", "10.{1}.{2}.{3}", "INV{0:04}")
_BOILERPLATE = "This message is part of batch run v2.4.1 and is confidential. Reply in the agreed format only. " * 12


def changing_values(seed, turns=40):
    """Rows in one of three formats. Each key is written several times, and asked for amid boilerplate."""
    rng = random.Random(seed)
    row, newest, messages = _ROWS[seed % 3], {}, []
    for _ in range(turns):
        batch = {key: f"{rng.getrandbits(40):010x}" for key in rng.sample(range(150), 12)}
        newest |= batch
        messages += [user("Store these:\n" + "\n".join(row(*entry) for entry in batch.items())), say("Stored.")]
    asked = []
    for count in (1, 1, 3, 6):
        keys = rng.sample(sorted(newest), count)
        names = ", ".join(_KEYS[seed % 3].format(key, key % 7, key // 7 % 7, key // 49) for key in keys)
        asked.append((f"{_BOILERPLATE}\nLook up {names}.\n{_BOILERPLATE}", [newest[key] for key in keys]))
    return Talk(messages, asked)


def _in_a_language(seed, turns, request, prose, facts, asked, **style):
    rng = random.Random(seed)
    filler = [
        [user(request.format(rng.choice(prose[0]))), say(_sentences(rng, 10, *prose, **style))] for _ in range(turns)
    ]
    return Talk(_scattered(rng, filler, [[user(told), say(reply)] for told, reply in facts]), asked)


def chinese_chat(seed, turns=50):
    prose = (
        ["天气", "历史", "音乐", "城市交通", "茶文化", "电影"],
        ["在很多地方", "对年轻人来说", "从长远来看"],
        ["非常重要", "变化很快", "值得研究", "有不同的看法"],
    )
    facts = [
        ("我的猫叫团子，今年三岁了。", "好的。"),
        ("订单A7731寄到哪里了？", "已经送到杭州西湖区的驿站。"),
        ("成都有什么好吃的？", "推荐玉林路的陈记火锅，招牌是毛肚。"),
    ]
    asked = [
        ("我的猫叫什么名字？", ["团子"]),
        ("请取消订单A7731。", ["杭州西湖区"]),
        ("你之前推荐的火锅店在哪条路？", ["玉林路"]),
    ]
    return _in_a_language(seed, turns, "请介绍一下{}。", prose, facts, asked, gap="", end="。")


def japanese_chat(seed, turns=50):
    prose = (
        ["天気", "歴史", "音楽", "鉄道", "映画", "料理"],
        ["は多くの地域で", "は若い人にとって", "は長い目で見ると"],
        ["とても大切です", "変化しています", "人気があります"],
    )
    facts = [
        ("私の娘はピーナッツのアレルギーがあります。", "承知しました。"),
        ("京都の宿を探しています。", "嵐山の旅館「月見荘」がおすすめです。一泊二万円です。"),
    ]
    asked = [("私の娘のアレルギーは何でしたか？", ["ピーナッツ"]), ("「月見荘」を予約してください。", ["一泊二万円"])]
    return _in_a_language(seed, turns, "{}について教えてください。", prose, facts, asked, gap="", end="。")


def french_chat(seed, turns=50):
    """The questions are typed without accents, or with accents as separate characters."""
    prose = (
        ["la météo", "le théâtre", "l'économie", "la randonnée", "le cinéma"],
        ["évolue vite", "reste un sujet délicat", "intéresse les élèves"],
        ["en été", "dans la région", "depuis des années"],
    )
    facts = [
        ("Ma sœur Hélène habite à Besançon depuis février.", "C'est noté."),
        ("Une idée de dessert ?", "La crème brûlée se cuit quarante minutes au bain-marie."),
    ]
    asked = [
        ("Ou habite Helene ?", ["Besançon"]),
        ("Rappelle-moi la cuisson de la cre\u0300me bru\u0302le\u0301e.", ["quarante minutes"]),
    ]
    return _in_a_language(seed, turns, "Parle-moi un peu de {}.", prose, facts, asked)


KINDS = (support_chat, long_story, research_run, changing_values, chinese_chat, japanese_chat, french_chat)
