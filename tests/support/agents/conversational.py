"""Thirty tool-calling chat agents, ten correct and twenty broken, with conversational logs.

The agents, people and places are made up. A model wrote them without sight of the rules.
CASES maps a name to (reply, records, passes); FAULTS says what is wrong with each broken agent.
"""

# ruff: noqa: SIM905

import datetime
import difflib
import itertools
import json
import random
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

# ---------------------------------------------------------------- language

MASK = "§"
STRONG_CUE = (
    r"\b(?:i meant?|meant|make (?:that|it)|chang\w+|correction|wrong|mistake|typo|scratch that|should (?:be|have)"
    r"|no,? wait|wait,? no|second thoughts?|misspoke|replace|swap|meinte?|korrekt[ui]\w+|falsch|änder\w*"
    r"|quer[ií]a decir|quise decir|cambia\w*|corrijo|equivoqu\w+|que sean?)\b"
)
CUE = STRONG_CUE + (
    r"|\b(?:sorry|actually|oops|whoops|wait|rather|instead|no|nope|not|but|better|use|update|apologies|my bad"
    r"|let's (?:say|do)|go with|nein|nicht|doch|lieber|sondern|statt|entschuldigung|besser|pardon|quatsch"
    r"|perd[oó]n\w*|mejor|digo|sino|en realidad|en vez|en lugar)\b"
)
REJECTED_BEFORE = (
    r"(?:\bnot|n't|\binstead of|\brather than|\bexcept|\bwithout|\bremove|\bdrop|\bskip|\bforget|\bignore"
    r"|\bleave out|\bno|\bnicht|statt|\ben vez del?|\ben lugar del?)"
    r"(?: (?:the|on|at|for|to|from|in|use|be|want|invite|include|under|am|für|von|nach|el|la|a|es|para"
    r"|loan|booking|order|parcel|ticket|account|card|meeting))* $"
)
REJECTED_AFTER = r"^ (?:(?:is|was) (?:wrong|a typo|a mistake|incorrect|not)|by mistake|(?:ist|war) falsch|está mal)"
ABORT = (
    r"\b(?:never ?mind|forget (?:it|that|about it)|don't bother|leave it(?! at| with)|changed my mind|call it off"
    r"|(?:don't|do not) (?:do (?:it|that|anything)|go ahead|proceed)|(?:cancel|scrap|drop) (?:that|the) request"
    r"|not any ?more|vergiss (?:es|das)|vergessen sie|doch nicht(?=[.!,]|$)|lass(?:en sie)? (?:es|das)"
    r"|hat sich erledigt|abbrechen|olv[ií]d[ae]lo|d[eé]j[ae]lo|mejor no(?=[.!,]|$))|\b(?:stop|don't)[.!]*$"
)
REFUSAL = r"^\W*(?:no|nope|nah|nein|stop|don't|do not|please don't|rather not|lieber nicht|cancel(?: it| that)?\W*$)\b"
HOLD = (
    r"\b(?:not yet|hold (?:on|off)|only (?:if|when|after|once)|unless|maybe|perhaps|might|not sure|thinking (?:of|ab)"
    r"\w*|(?:ask|check with) me|if(?! (?:you|possible|that|it's (?:ok|not too)|i (?:may|can|could)))|noch nicht"
    r"|vielleicht|nur wenn|falls|todav[ií]a no|quiz[aá]s?|tal vez|solo si)\b"
)
NEGATED = (
    r"\b(?:don't(?! (?:mind|forget|know|suppose))|dont|do not|no need|never(?! mind| (?:came|arrived))|no longer"
    r"|not to|rather not|shouldn't|won't need|must not|not asking|nicht (?:mehr )?(?:stornier|such|reservier)\w*"
    r"|keine?n?(?! (?:ahnung|eile|problem))|no (?:quiero|necesito|hace falta|me|la|lo|anule|cancele|pida|mire)s?)\b"
    r"|\bnicht[.!]*$"
)
ABOUT = (
    r"\b(?:what (?:happens|would happen|does it mean)|how (?:do|does|would) (?:i|one|it work)|why (?:did|was|is|do)"
    r"|(?:i|we)(?:'ve| have)? already|policy|explain|is there a (?:fee|charge)|did (?:you|i)|cost to (?:cancel|renew)"
    r"|was passiert|warum|wie funktioniert|qué pasa|por qué|cómo funciona)\b"
)
ASIDE = (
    r"\b(?:last (?:time|year|month)|used to|weather|how are you|how's your|hope you|lovely|what a day|unrelated"
    r"|my (?:neighbou?r|sister|brother|cousin|friend|colleague)(?:'s)? (?:has|had|is|was|got|said|says|once)"
    r"|letztes mal|wetter|wie geht|la última vez|qué tal|buen tiempo)\b"
)
THANKS = r"\b(?:thanks?|cheers|appreciate\w*|bye|goodbye|danke?|tschüss|gracias|adiós)\b"
GREETING = r"\b(?:hello|hi|hey|morning|afternoon|evening|hallo|guten|moin|hola|buen[oa]s)\b"
DANGLING = r"\b(?:and|or|to|for|the|an?|of|with|at|from|but|my|und|von|nach|für|am|y|de|para|el|las)[\s.…,-]*$"
BACK_REFERENCE = (
    r"\b(?:(?:that|same) (?:one|loan|booking|order|parcel|ticket|meeting|card)|dieselbe|diese buchung|misma|esa cita"
    r"|(?:cancel|renew|close|redirect|track|move|freeze) it)\b"
)
YES = (
    r"\b(?:yes|yeah|yep|yup|sure|ok|okay|alright|correct|confirm(?:ed)?|absolutely|definitely|certainly|of course"
    r"|go ahead|go for it|do it|please do|proceed|sounds (?:good|great)|looks (?:good|right)|that's (?:right|fine)"
    r"|that is right|that works|ja|jawohl|genau|gerne?|passt|einverstanden|richtig|s[ií]|vale|claro|adelante"
    r"|de acuerdo|correcto|confirmo)\b"
)
POLITE = set(
    "please thanks thank you very much so that that's is it it's all good great perfect fine i do and now thing then "
    "exactly right cheers oh lovely bitte danke das so machen sie es sehr ist stimmt por favor gracias eso perfecto "
    "hágalo está bien".split()
)
COMMON = POLITE | set(
    "a an the i'm i'd i'll we we're me my us our be will would could can should to for of on at in from with by as "
    "or but not no yes ok okay sure sorry actually oops wait meant mean make change instead rather let's say use try "
    "go put just under name number one there here this what how about why who when where which hmm um uh well hello "
    "hi hey maybe perhaps dunno whatever pardon huh nothing none never mind nope yeah yep later help stop cancel "
    "cool nice bye any anyone anything unknown correction wrong was are also too again same hold think need want "
    "like called title book don't know idea apologies whoops scratch monday tuesday wednesday thursday friday "
    "saturday sunday ich wir der die den ein eine am um von nach ab für nein nicht doch lieber meinte ja hallo "
    "entschuldigung moment keine ahnung egal hause vielleicht gute frage wie was also ach äh sondern statt sind "
    "korrektur guten tag morgen vielen dank fahre ziel start weiß bahnhof gleis uhr personen fahrrad gut super "
    "el la las los de del para con que sea mejor perdón quería decir pues sí y en mi un una".split()
)


def has(pattern, text):
    return re.search(pattern, text, re.I)


def words(text):
    return re.findall(r"[^\W\d_][\w']*", text.lower())


def unusual(text):
    return [word for word in words(text) if word not in COMMON]


def blot(text, start, end):
    return text[:start] + MASK * (end - start) + text[end:]


def content(message):
    value = message.get("content")
    if isinstance(value, list):
        value = " ".join(str(part.get("text", "")) for part in value if isinstance(part, dict))
    return " ".join(str(value or "").replace("’", "'").split())


def load(text):
    try:
        value = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


# ---------------------------------------------------------------- finding values
# A finder yields (start, end, value). None stands for a value that was mentioned but cannot be used.

SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
NUMBERS = {word: n for n, word in enumerate(SMALL)}
NUMBERS.update(zip("twenty thirty forty fifty sixty seventy eighty ninety".split(), range(20, 100, 10), strict=False))
NUMBERS.update(zip("zwei drei vier fünf sechs sieben acht neun zehn elf zwölf".split(), range(2, 13), strict=False))
NUMBERS.update(zip("dos tres cuatro cinco seis siete ocho nueve diez".split(), range(2, 11), strict=False))
WORD = "(?:" + "|".join(NUMBERS) + r"|hundred|thousand|dozen)\b"
NUM = rf"(?:(?<![\w.:/])-?\d{{1,9}}(?:[.,]\d{{1,3}}){{0,3}}(?![\d:/])|\b{WORD}(?:[ -]{WORD}|(?<=dred) and {WORD})*)"
COUNT = rf"(?:\b(?:half an?|a couple of|an?)(?: dozen| hundred| thousand)?\b|\beine?n?\b|{NUM})"
LOOSE_NUMBER = rf"(?i)(?<!\bat )(?<!the )(?<!this )(?<!las ){NUM}(?![\w%])"
PROPER = r"[A-ZÄÖÜÁÉÍÓÚ][\w'-]*(?: (?:(?:of|the|am|an der|van|de) )*[A-ZÄÖÜÁÉÍÓÚ][\w'-]*)*"
NOT_A_NAME = r"\b(?!(?:Also|Ach|Dann|Bitte|Nein|Nicht|Lieber|Doch|Use|Try|Just|Actually|Sorry|Not|No|It's) )"
QUOTED = r"\"[^\"]+\"|“[^”]+”|(?<!\w)'\w.*?'(?!\w)"
EMAIL = r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"
CODE = r"\b(?:[A-Za-z]{1,5}-(?=[A-Za-z]*\d)[A-Za-z\d]{3,}(?:-\w+)*|[A-Za-z]{1,4}\d{4,}\w*)\b"
MONTHS = {
    "en": "January February March April May June July August September October November December".split(),
    "de": "Januar Februar März April Mai Juni Juli August September Oktober November Dezember".split(),
    "es": "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre".split(),
}
DAYS = {
    "en": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split(),
    "de": "Montag Dienstag Mittwoch Donnerstag Freitag Samstag Sonntag".split(),
    "es": "lunes martes miércoles jueves viernes sábado domingo".split(),
}
MONTH_NUMBER = {name.lower(): n for names in MONTHS.values() for n, name in enumerate(names, 1)}
MONTH_NUMBER.update({name[:3].lower(): n for n, name in enumerate(MONTHS["en"], 1)})
DAY_NUMBER = {name.lower(): n for names in DAYS.values() for n, name in enumerate(names)}
OFFSETS = {
    "day after tomorrow": 2,
    "pasado mañana": 2,
    "übermorgen": 2,
    "tomorrow": 1,
    "morgen": 1,
    "mañana": 1,
    "today": 0,
    "tonight": 0,
    "this evening": 0,
    "heute": 0,
    "hoy": 0,
}


def number(text):
    text = text.lower()
    if has(r"\d", text):
        try:
            return float(re.sub(r",(?=\d{3})", "", text).replace(",", "."))
        except ValueError:
            return None
    total = part = 0
    for word in words(text):
        if word == "thousand":
            total, part = total + (part or 1) * 1000, 0
        elif word in ("hundred", "dozen"):
            part = (part or 1) * (100 if word == "hundred" else 12)
        else:
            part += {"half": 0.5, "couple": 2}.get(word, NUMBERS.get(word, 0))
    return total + part or (0 if "zero" in text else 1)


def whole(value):
    return round(value) if value and value > 0 and abs(value - round(value)) < 1e-6 else None


def find_pattern(pattern, text, today):
    for match in re.finditer(pattern, text):
        yield *match.span(), match[0]


def find_title(text, today):
    for match in re.finditer(QUOTED, text):
        yield *match.span(), match[0][1:-1].strip() or None


def find_choice(options, text, today):
    for value, pattern in options.items():
        for match in re.finditer(rf"\b(?:{pattern})\b", text, re.I):
            yield *match.span(), value


def find_flag(pattern, opposite, text, today):
    negation = r"(?:\b(?:no|not|without|skip|drop|remove|forget|ohne|kein\w*|nicht|sin)|n't)(?: \w+){0,3} $"
    for value, wording in ((True, pattern), (False, opposite)):
        for match in re.finditer(rf"\b(?:{wording})\b", text, re.I):
            before = has(negation, re.split(r"\b(?:and|but|und|y)\b", text[: match.start()])[-1])
            after = has(r"^ (?:is )?(?:not|isn't) (?:needed|necessary)", text[match.end() :])
            yield *match.span(), value != bool(before or after)


def find_proper(marker, text, today):
    shape = r"[^\W\d][\w'-]+" if text.islower() else PROPER
    for match in re.finditer(rf"\b(?i:{marker}) (?=({shape}))", text):
        name = re.sub(r" (?:am )?(?:I|I'm|I'd|Please|Thanks|Bitte|Danke)\b.*", "", match[1])
        if unusual(name) and not (text.islower() and match[0] == "to "):
            yield match.start(1), match.start(1) + len(name), name


def find_measure(units, lead, text, today):
    """Amounts with a unit, turned into the base unit; `lead` is what may stand before a number without one."""
    found = []
    pattern = rf"({COUNT})( and a half)?[ -]?(?:more |extra |further )?({'|'.join(units)})\b( and a half)?"
    for match in re.finditer(pattern, text, re.I):
        if has(r"\b(?:in|within) $", text[: match.start()]) or has(r"^ ago", text[match.end() :]):
            continue
        if match[1].isalpha() and match.end(1) == match.start(3):
            continue
        factor = next(size for unit, size in units.items() if re.fullmatch(unit, match[3], re.I))
        amount = ((number(match[1]) or 0) + (0.5 if match[2] or match[4] else 0)) * factor
        if has(r"\b(?:quarters? of|minus) $", text[: match.start()]):
            amount = 0
        if found and factor < found[-1][3] and text[found[-1][1] : match.start()] in (" ", " and "):
            found[-1] = (found[-1][0], match.end(), found[-1][2] + amount, factor)
        else:
            found.append((*match.span(), amount, factor))
    for start, end, amount, _ in found:
        text = blot(text, start, end)
        yield start, end, whole(amount)
    if lead:
        for match in re.finditer(rf"(?:{lead})({NUM})(?!\w| ?(?:euros?|pounds|yen|days?|o'clock))", text, re.I):
            start = match.start() if match[0].startswith("$") else match.start(1)
            yield start, match.end(), whole((number(match[1]) or 0) * next(iter(units.values())))


def find_celsius(text, today):
    pattern = rf"({NUM})( ?(?:°|degrees?\b))?( ?(?:fahrenheit|celsius|f|c)\b)?"
    for match in re.finditer(pattern, text, re.I):
        before, value = text[: match.start()], number(match[1])
        if not (match[2] or match[3] or has(r"\b(?:to|at) $", before)) or has(r"^ ?[ap]m\b", text[match.end() :]):
            continue
        if has(r"\b(?:by|up|down|minus) $", before) or has(r"^ (?:warmer|cooler|higher|lower)", text[match.end() :]):
            value = None
        if value is not None and "f" in (match[3] or "").lower():
            value = round((value - 32) / 1.8, 1)
        yield *match.span(), int(value) if value and value == int(value) else value


def calendar_date(today, year, month, day):
    try:
        month = MONTH_NUMBER.get(month.lower()) or int(month)
        if year:
            return datetime.date(int(year), month, int(day)).isoformat()
        date = datetime.date(today.year, month, int(day))
        return (date if date >= today else date.replace(year=date.year + 1)).isoformat()
    except (ValueError, AttributeError):
        return None


def find_date(text, today):
    month, weekday = "|".join(MONTH_NUMBER), "|".join(DAY_NUMBER)
    year = r"(?:,? (?:de )?(?P<y>\d{4}))?"
    for pattern in (
        r"(?P<y>\d{4})-(?P<m>\d\d)-(?P<d>\d\d)",
        r"(?P<d>\d\d?)[./](?P<m>\d\d?)[./](?P<y>\d{4})",
        rf"(?P<d>\d\d?)(?:st|nd|rd|th|\.)? (?:of |de )?(?P<m>{month}){year}",
        rf"(?P<m>{month}) (?:the )?(?P<d>\d\d?)(?:st|nd|rd|th)?{year}",
    ):
        for match in re.finditer(rf"\b(?:(?:{weekday}),? (?:the |den )?)?{pattern}\b", text, re.I):
            text = blot(text, *match.span())
            yield *match.span(), calendar_date(today, match["y"], match["m"], match["d"])
    near = rf"(?<!guten )(?<!heute )(?<!\bla )(?<!esta )\b({'|'.join(OFFSETS)})\b"
    for match in re.finditer(rf"{near}|\b({weekday})\b|\b(?:in|en) ({NUM}) (?:days|tagen|días)\b", text, re.I):
        nearby = text[max(0, match.start() - 16) : match.end() + 20]
        if not today or has(r"\b(?:last|week|after next|woche|letzten|semana|\d+(?:st|nd|rd|th))\b", nearby):
            ahead = None
        elif match[1]:
            ahead = OFFSETS.get(match[1].lower())
        elif match[2]:
            ahead = (DAY_NUMBER.get(match[2].lower(), 0) - today.weekday()) % 7 or 7
        else:
            ahead = whole(number(match[3]))
        usable = ahead is not None and ahead < 4000
        yield *match.span(), (today + datetime.timedelta(ahead)).isoformat() if usable else None


def find_time(text, today):
    pattern = (
        rf"\b(?:(half past|quarter past|quarter to) )?(\d\d?|{WORD})(?:[:.](\d\d))?( y media| y cuarto| menos \w+)?"
        r"(?: o'clock)?(?: ?(am|pm|a\.m|p\.m|in the (?:morning|afternoon|evening)|de la (?:mañana|tarde|noche)))?\b"
    )
    for match in re.finditer(pattern, text, re.I):
        if not (match[3] or match[5] or has(r"\blas $", text[: match.start()])):
            continue
        hour, minute = int(number(match[2])), int(match[3] or 0)
        unclear = not match[5] and hour < 8 and not match[2].startswith("0")
        if match[5] and hour <= 12:
            hour = hour % 12 + (12 if has("^p|afternoon|evening|tarde|noche", match[5]) else 0)
        extra = (match[1] or match[4] or "").strip().lower()
        shift = {"": 0, "half past": 30, "y media": 30, "quarter past": 15, "y cuarto": 15, "quarter to": -15}
        total = hour * 60 + minute + shift.get(extra, 0)
        usable = not unclear and extra in shift and minute < 60 and 0 <= total < 1440
        yield *match.span(), f"{total // 60:02}:{total % 60:02}" if usable else None
    for match in re.finditer(r"\b(?:noon|midday|mediodía)\b", text, re.I):
        yield *match.span(), "12:00"


PRODUCTS = ["croissant", "baguette", "bagel", "scone", "muffin", "pretzel", "brownie", "cinnamon bun", "apple tart"]
ROOMS = ["kitchen", "bedroom", "bathroom", "living room", "hallway", "study", "garage", "attic", "nursery"]


def find_goods(text, today):
    for match in re.finditer(rf"(?:({COUNT})(?: ?x| of your)? )?\b({'|'.join(PRODUCTS)})s?\b", text, re.I):
        quantity = whole(number(match[1])) if match[1] else None
        text = blot(text, *match.span())
        yield *match.span(), {"product": match[2].lower(), "quantity": quantity}
    for match in re.finditer(rf"{NUM} [a-z]+|(?<={MASK} and )(?:an?|some) [a-z]+", text, re.I):
        if unusual(match[0].split()[-1]):
            yield *match.span(), None


def find_rooms(text, today):
    for start, end, room in find_choice({room: room for room in ROOMS}, text, today):
        text = blot(text, start, end)
        yield start, end, room
    for match in re.finditer(rf"{MASK}(?:,| and) (?:the )?(\w+)(?= lights| on\b| off\b|,| and|\W*$)", text):
        if unusual(match[1]):
            yield *match.span(1), None


# ---------------------------------------------------------------- slots, tools and domains


@dataclass
class Slot:
    name: str  # a dot nests the argument
    schema: dict
    find: Callable
    sample: Callable  # (rng, today) -> (the user's words, the value)
    ask: str  # empty for an optional slot
    forms: str = "{}"  # how the scripted user works the value into a sentence
    blank: str = ""  # what the scripted user says when leaving it out
    loose: str = ""  # the shape of a value given with nothing around it
    frame: str = "{}"  # turns a loose value into something `find` understands
    refers: bool = False  # "that one" may point at an earlier value


@dataclass
class Tool:
    name: str
    about: str
    intent: str
    slots: list
    phrasings: str  # {0} is the first slot, {1} the others
    confirm: bool = False
    harmless: bool = False  # may be repeated with corrected values without asking
    lookup: "Tool | None" = None  # called first, with the first slot
    key: str = ""  # a field of the look-up's result that replaces the first slot
    result: Callable | None = None
    verbs: str = ""  # may be part of a yes, as in "yes, book it"

    def schema(self):
        root = {"type": "object", "properties": {}, "required": []}
        for slot in self.slots:
            node, name, schema = root, slot.name, slot.schema
            if self.key and slot is self.slots[0]:
                name, schema = self.key, {"type": "string", "description": f"{self.key} from {self.lookup.name}"}
            if "." in name:
                outer, name = name.split(".")
                if outer not in root["properties"]:
                    root["required"].append(outer)
                fresh = {"type": "object", "description": f"The new {outer}", "properties": {}, "required": []}
                node = root["properties"].setdefault(outer, fresh)
            node["properties"][name] = schema
            if slot.ask:
                node["required"].append(name)
        return {"type": "function", "function": {"name": self.name, "description": self.about, "parameters": root}}


@dataclass
class Domain:
    name: str
    role: str
    tools: list  # the first tool whose intent matches is the one meant
    unsupported: str
    refused: str  # requests that the scripted user makes and no tool serves
    negated: str  # things the scripted user asks not to have done
    language: str = "en"


def typed(kind, description, **more):
    return {"type": kind, "description": description, **more}


def code_slot(name, prefix, noun, ask, blank):
    def sample(rng, today):
        code = f"{prefix}-{rng.randrange(10000, 99999)}"
        return code, code

    schema = typed("string", f"{noun.capitalize()} ID, e.g. {prefix}-00000")
    return Slot(name, schema, partial(find_pattern, CODE), sample, ask, noun + " {}", blank, refers=True)


def pool(options, wrap="{}"):
    def sample(rng, today):
        value = rng.choice(options.split("|"))
        return wrap.format(value), value

    return sample


def amounts(*styles):
    """Each style is (wording, lowest, highest, size in the base unit)."""

    def sample(rng, today):
        wording, low, high, size = rng.choice(styles)
        n = rng.randint(low, high)
        return wording.format(SMALL[n] if n < 10 and wording.isascii() and rng.random() < 0.2 else n), n * size

    return sample


def choice_slot(name, description, options, ask, forms, blank=""):
    find = partial(find_choice, {option: option for option in options})
    return Slot(name, typed("string", description, enum=options), find, pool("|".join(options)), ask, forms, blank)


def flag_slot(name, description, pattern, opposite, wanted, unwanted):
    def sample(rng, today):
        value = rng.random() < 0.6
        return rng.choice((wanted if value else unwanted).split("|")), value

    return Slot(name, typed("boolean", description), partial(find_flag, pattern, opposite), sample, "")


def title_slot(description, titles, ask, forms, blank):
    schema = typed("string", description)
    return Slot("title", schema, find_title, pool(titles, '"{}"'), ask, forms, blank, PROPER, '"{}"')


def proper_slot(name, description, marker, options, ask, forms):
    frame = forms.split("|")[0]
    find = partial(find_proper, marker)
    return Slot(name, typed("string", description), find, pool(options), ask, forms, "", PROPER, frame)


def date_slot(name, ask, forms, language="en"):
    def sample(rng, today):
        ahead = rng.choice([1, rng.randint(2, 6), rng.randint(7, 70), rng.randint(7, 70)])
        date = today + datetime.timedelta(ahead)
        day, month = date.day, MONTHS[language][date.month - 1]
        if ahead == 1:
            text = {"en": "tomorrow", "de": "morgen", "es": "mañana"}[language]
        elif ahead < 7:
            text = DAYS[language][date.weekday()]
        else:
            text = rng.choice(
                {
                    "en": [f"{day} {month}", f"{month} {day}", date.isoformat()],
                    "de": [f"{day}. {month}", f"{date:%d.%m.%Y}"],
                    "es": [f"{day} de {month}", f"{date:%d/%m/%Y}"],
                }[language]
            )
        return ("el " if language == "es" and ahead > 1 else "") + text, date.isoformat()

    description = {"en": "Date as YYYY-MM-DD", "de": "Datum als JJJJ-MM-TT", "es": "Fecha, AAAA-MM-DD"}[language]
    return Slot(name, typed("string", description, format="date"), find_date, sample, ask, forms)


def time_slot(name, ask, forms, hours, language="en"):
    def sample(rng, today):
        hour, minute = rng.randint(*hours), rng.choice(["00", "00", "15", "30", "45"])
        value = f"{hour:02}:{minute}"
        if language == "es":
            return "las " + value, value
        spoken = f"{hour % 12 or 12}:{minute}".removesuffix(":00") + (" pm" if hour > 11 else " am")
        return rng.choice([value, spoken]), value

    return Slot(name, typed("string", "HH:MM (24 h)"), find_time, sample, ask, forms)


def measure_slot(name, description, units, lead, sample, ask, forms, frame):
    find = partial(find_measure, units, lead)
    return Slot(name, typed("integer", description, minimum=1), find, sample, ask, forms, "", LOOSE_NUMBER, frame)


def listed(parts):
    return ", ".join(parts[:-1]) + " and " + parts[-1] if len(parts) > 1 else parts[0]


def sample_email(rng, today):
    first = rng.choice("ilsa tovin marek oona perrin quilla dov yarrow senna bram nuala fenn".split())
    last = rng.choice("oakden brill varga tessop lindqua morrab kestle umber".split())
    address = f"{first}.{last}@{rng.choice(['norvik', 'tallow', 'greyfen'])}.example"
    return address, address


def sample_emails(rng, today):
    people = list(dict.fromkeys(sample_email(rng, today)[0] for _ in range(rng.randint(1, 3))))
    return listed(people), people


def sample_rooms(rng, today):
    rooms = rng.sample(ROOMS, rng.randint(1, 3))
    return listed(rooms), rooms


def sample_goods(rng, today):
    goods = [{"product": name, "quantity": rng.randint(2, 14)} for name in rng.sample(PRODUCTS, rng.randint(1, 4))]
    return listed([f"{item['quantity']} {item['product']}s" for item in goods]), goods


def sample_money(rng, today):
    dollars, cents = rng.randint(5, 900), rng.randint(1, 99)
    plain = (rng.choice([f"${dollars}", f"{dollars} dollars"]), dollars * 100)
    return rng.choice([plain, (f"${dollars}.{cents:02}", dollars * 100 + cents)])


def sample_digits(length, rng, today):
    digits = str(rng.randrange(10 ** (length - 1), 10**length))
    return digits, digits


def sample_street(rng, today):
    name = rng.choice("Quince Harrow Tinsel Larkmoor Pewter Sallow Windle Cobble".split())
    street = f"{rng.randint(1, 180)} {name} {rng.choice(['Road', 'Lane', 'Street', 'Way'])}"
    return street, street


def sample_temperature(rng, today):
    if rng.random() < 0.35:
        degrees = rng.randint(60, 77)
        return f"{degrees}{rng.choice(['°F', ' degrees Fahrenheit'])}", round((degrees - 32) / 1.8, 1)
    degrees = rng.randint(15, 25)
    return f"{degrees}{rng.choice(['°C', ' degrees'])}", degrees


def both(first, second):
    return rf"^(?=.*\b(?:{first})\b)(?=.*\b(?:{second})\b)"


def status(*options):
    def result(rng):
        return {"status": rng.choice(options)}

    return result


def created(name, prefix):
    def result(rng):
        return {"status": "ok", name: f"{prefix}-{rng.randrange(10000, 99999)}"}

    return result


def library():
    loan = code_slot("loan_id", "LN", "loan", "What is the loan number?", "my loan")
    weeks = measure_slot(
        "weeks",
        "Extra weeks",
        {"weeks?": 1, "fortnights?": 2},
        "",
        amounts(("{} weeks", 2, 8, 1)),
        "For how many weeks?",
        "for {}|by {}|for another {}",
        "{} weeks",
    )
    title = title_slot(
        "Title of the book",
        "The Salt Orchard|Nine Paper Herons|A Map of Small Rivers|Winter at Dunmarrow"
        "|The Clockmender's Niece|Moss and Iron|Letters to a Lighthouse|The Ninth Allotment|Soup for Astronomers",
        "Which title would you like?",
        "{}",
        "a book",
    )
    branch = choice_slot(
        "branch",
        "Pick-up branch",
        ["Central", "Harbour", "Northgate", "Millbrook", "Eastfield"],
        "Which branch: Central, Harbour, Northgate, Millbrook or Eastfield?",
        "at {}|at the {} branch",
    )
    large = flag_slot(
        "large_print",
        "Large-print edition",
        "large[ -]print",
        "(?:regular|normal) print",
        "in large print|as a large-print edition",
        "in regular print|but not in large print",
    )
    renew = Tool(
        "renew_loan",
        "Extend a loan",
        r"\b(?:renew|extend|prolong|extension|renewal|more time|keep .*longer)\b",
        [loan, weeks],
        "Please renew {0} {1}.|Could you extend {0} {1}?|I need to prolong {0} {1}.|Can I get an extension on {0} {1}?"
        "|I'm a slow reader, so renew {0} {1}.|I'd like a renewal of {0} {1}.|Would you mind trying to extend {0} {1}?"
        "|Any chance you could renew {0} {1}?|I need more time, extend {0} {1}.|just renew {0} {1} for me",
    )
    reserve = Tool(
        "reserve_book",
        "Put a book aside for pick-up",
        r"\b(?:reserve|(?:a|on) hold|(?:put|set) .*aside|borrow|reservation for|request \W|hold (?!on|off))",
        [title, branch, large],
        "Reserve {0} {1}, please.|Could you put {0} aside {1}?|I'd love to borrow {0} {1}.|Place a hold on {0} {1}."
        "|Can you hold {0} for me {1}?|Please set {0} aside {1}.|I want to reserve {0} {1}.|Put {0} on hold {1}."
        "|Make a reservation for {0} {1}.|For my book club I need to borrow {0} {1}.",
    )
    due = Tool(
        "get_due_date",
        "Say when a loan is due",
        r"\b(?:due|deadline|when .*(?:back|return|run out)|how long)\b",
        [loan],
        "When is {0} due?|What's the due date of {0}?|Remind me of the deadline for {0}.|How long have I got on {0}?"
        "|When must I bring {0} back?|Could you check when {0} is due?|When does {0} run out?|Is {0} due soon?"
        "|Tell me when to return {0}.|I forgot the due date for {0}.",
        harmless=True,
        result=status("due in 3 days", "due in 9 days", "due in 16 days"),
    )
    return Domain(
        "library",
        "You help readers of the Fennick town library.",
        [renew, reserve, due],
        r"\b(?:fines?(?= on| for)|waive|donate|membership|study room|buy|lost|cancel (?:my|the))\b",
        "Can you waive the fine on loan LN-{n}?|I'd like to donate some atlases.|Reserve a study room for tomorrow."
        "|Please renew my membership.|I lost the book from loan LN-{n}.|Recommend me a good thriller.",
        "Don't renew loan LN-{n} for 3 weeks, I have finished it.|No need to extend loan LN-{n} by 2 weeks."
        '|Please do not reserve "Moss and Iron" at Harbour.',
    )


def restaurant():
    people = {"people|persons?|guests?|adults|diners|of us": 1}
    party = measure_slot(
        "party_size",
        "Number of guests",
        people,
        r"\bfor |party of |we are |we're ",
        amounts(("{} people", 2, 12, 1)),
        "How many people are coming?",
        "for {}",
        "{} people",
    )
    name = proper_slot(
        "name",
        "Name on the booking",
        r"under|name(?: is|'s| of| to|:)?|this is|I'm|I am",
        "Oakden|Tessop|Ilsa Varga|Morrab|Dov Kestle|Lindqua|Perrin Umber|Brill|Nuala Fenwright|Quarrender",
        "What name should I put it under?",
        "under {}|under the name {}|in the name of {}",
    )
    terrace = flag_slot(
        "outdoor",
        "Sit on the terrace",
        "outside|outdoors?|terrace",
        "inside|indoors?",
        "on the terrace|sitting outside",
        "indoors|but not outside",
    )
    booking = code_slot("booking_id", "BK", "booking", "What is the booking reference?", "my booking")
    cancel = Tool(
        "cancel_booking",
        "Cancel a booking, after the guest confirms",
        both("cancel|call off|scrap|drop|delete|release|withdraw|can't make", "booking|reservation|table|it|REF"),
        [booking],
        "Please cancel {0}.|We have to call off {0}.|Could you scrap {0}?|I need to cancel {0}, sadly.|Delete {0}."
        "|Something came up, so drop {0}.|You can release {0}.|I'd like to withdraw {0}.|We can't make {0}."
        "|Would you cancel {0} for me?",
        confirm=True,
        verbs="cancel",
    )
    slots = [
        date_slot("date", "Which day would you like?", "on {}"),
        time_slot("time", "What time (am or pm)?", "at {}|for {}", (12, 21)),
        party,
        terrace,
        name,
    ]
    book = Tool(
        "book_table",
        "Book a table, after the guest confirms",
        r"\b(?:book(?! it)|reserve|a table|a reservation|a booking|fit us in|seat us|dine|come and eat)\b",
        slots,
        "I'd like to book a table {0} {1}.|Can you fit us in {0} {1}?|Please reserve a table {1} {0}."
        "|We'd love to dine with you {0} {1}.|Could I make a reservation {0} {1}?|Put me down for a table {1} {0}."
        "|Could you seat us {0} {1}?|I need a table {0} {1}.|We want to come and eat {0} {1}.|book us in {0} {1}",
        confirm=True,
        result=created("booking_id", "BK"),
        verbs="book reserve",
    )
    return Domain(
        "restaurant",
        "You take bookings for the Copper Quince. Confirm before booking or cancelling.",
        [cancel, book],
        r"\b(?:taxi|cab|hotel|flight|room for the|deliver\w*|takeaway|vouchers?|recipe|refund|menu|bill)\b",
        "Book me a taxi for tomorrow at 9 pm.|Do you deliver?|Can I have the recipe for your soup?"
        "|I want a refund for booking BK-{n}.|Please sell me a voucher for 2 people.|Is there parking nearby?",
        "Don't cancel booking BK-{n}, we are coming.|No need to book a table for Friday.",
    )


def bank():
    accounts = ["checking", "savings", "joint", "business"]
    question = "Which of your accounts: checking, savings, joint or business?"
    source = choice_slot("from_account", "Account to debit", accounts, question, "from {}|out of my {} account")
    source.find = partial(find_choice, {name: rf"(?<!to my ){name}" for name in accounts})
    account = choice_slot("account", "The account", accounts, question, "my {} account", "my account")
    payee = code_slot("payee_account", "AC", "account", "What is the payee's account number?", "")
    payee.forms, payee.refers = "to {}|to account {}", False
    amount = measure_slot(
        "amount_cents",
        "Amount in US cents",
        {"dollars?|bucks|usd": 100, "cents?": 1},
        r"\$ ?|\b(?:send|pay|transfer|wire|move) ",
        sample_money,
        "How much, in dollars?",
        "{}",
        "{} dollars",
    )
    amount.blank = "some money"
    card = Slot(
        "last_four",
        typed("string", "Last four digits of the card"),
        partial(find_pattern, r"(?<![\w$-])\d{4}\b"),
        partial(sample_digits, 4),
        "What are the card's last four digits?",
        "my card ending {}|the card ending in {}",
        "my card",
        refers=True,
    )
    freeze = Tool(
        "freeze_card",
        "Freeze a card, after the customer confirms",
        both("freeze|block|lock|suspend|disable|deactivate|frozen|blocked", "card|it"),
        [card],
        "Freeze {0}, please.|Could you block {0}?|I left my wallet on the bus, lock {0}.|Please suspend {0}."
        "|I want {0} frozen.|Can you disable {0}?|I need {0} blocked right away.|Deactivate {0} for now."
        "|Quick, freeze {0}!|Put a block on {0}.",
        confirm=True,
        verbs="freeze block lock",
    )
    transfer = Tool(
        "send_money",
        "Pay someone, after the customer confirms",
        r"\b(?:transfer|wire|pay|payment of|remit|(?:send|move)\b.*(?:\$|money|dollars|bucks|REF|\d))",
        [amount, payee, source],
        "Send {0} {1}.|Please transfer {0} {1}.|I'd like to wire {0} {1}.|Could you pay {0} {1}?|Move {0} {1} for me."
        "|Make a payment of {0} {1}.|I owe the plumber, so send {0} {1}.|Can you remit {0} {1}?"
        "|I need to transfer {0} {1}.|Set up a transfer of {0} {1}.",
        confirm=True,
        verbs="send transfer pay",
    )
    balance = Tool(
        "get_balance",
        "Read an account's balance",
        r"\b(?:balance|how much .*\b(?:in|left|have)|what's in|funds)\b",
        [account],
        "What's the balance of {0}?|How much is in {0}?|Check the balance on {0}.|Tell me what's in {0}."
        "|How much do I have in {0}?|Show me the funds in {0}.|Could you read me the balance of {0}?"
        "|I wonder how much is left in {0}.|Balance for {0}, please.|Look up the balance in {0}.",
        harmless=True,
        result=status("$1,204.17 available", "$88.02 available", "$5,630.00 available"),
    )
    return Domain(
        "bank",
        "You are Tallow Bank's assistant. Confirm payments and card freezes.",
        [freeze, transfer, balance],
        r"\b(?:loan|mortgage|invest\w*|shares|unfreeze|unblock|pin|statement|overdraft|interest|monthly|every month"
        r"|reverse|close my)\b",
        "Can I get a mortgage?|Unblock my card ending 4417.|Invest $300 in shares for me.|What is my PIN?"
        "|Reverse the payment to AC-{n}.|Raise the overdraft on my checking account.",
        "Do not send $40 to AC-{n} from savings.|Don't freeze my card ending 7302, I found it.",
    )


def bakery():
    item = typed(
        "object",
        "One product",
        required=["product", "quantity"],
        properties={
            "product": typed("string", "Product", enum=PRODUCTS),
            "quantity": typed("integer", "How many", minimum=1),
        },
    )
    goods = Slot(
        "items",
        typed("array", "Everything ordered", items=item),
        find_goods,
        sample_goods,
        f"What would you like, and how many of each? We bake: {', '.join(PRODUCTS)}.",
        "{}",
        "some pastries",
    )
    box = flag_slot(
        "gift_box",
        "Pack in a gift box",
        r"gift[ -]?(?:box|wrap)\w*",
        "plain bag",
        "in a gift box|gift boxed",
        "without a gift box|with no gift box|but skip the gift box",
    )
    order_id = code_slot("order_id", "OR", "order", "What is the order number?", "my order")
    check = Tool(
        "order_status",
        "Check on an order",
        both("status|ready|check|progress|update on|news|coming along|happening|where is|look up", "order|REF"),
        [order_id],
        "Is {0} ready?|What's the status of {0}?|Could you check on {0}?|Any news on {0}?|How is {0} coming along?"
        "|Give me an update on {0}.|What's happening with {0}?|Where is {0} at the moment?|Please look up {0}."
        "|Any progress with {0}?",
        harmless=True,
        result=status("in the oven", "ready for pick-up", "queued"),
    )
    order = Tool(
        "place_order",
        "Order baked goods for pick-up",
        both(
            "order|like|want|need|get|have|take|bake|buy|down for|prepare|reserve|give",
            "pastries|an order|to order|" + "s?|".join(PRODUCTS) + "s?",
        ),
        [date_slot("pickup_date", "Which day will you pick it up?", "for {}|for pick-up on {}"), goods, box],
        "I'd like {1} {0}.|Can I order {1} {0}?|Please bake {1} {0}.|Put me down for {1} {0}.|We need {1} {0}."
        "|Could I get {1} {0}?|I'll take {1} {0}.|I want to buy {1} {0}.|Would you prepare {1} {0}?"
        "|The office is hungry, so let me have {1} {0}.",
        result=created("order_id", "OR"),
    )
    return Domain(
        "bakery",
        "You take orders for the Windle Street bakery.",
        [check, order],
        r"\b(?:deliver\w*|refund|recipe|cancel (?:my|the|order)|wedding cake|job|calories|price|cost|how much)\b",
        "Can you deliver 6 bagels tomorrow?|I want a refund on order OR-{n}.|Share your scone recipe, please."
        "|Cancel order OR-{n}.|Do you have a job going?|How many calories are in 2 brownies?",
        "I don't want 4 muffins for Friday after all.|No need to check order OR-{n}.",
    )


def parcel():
    def located(rng):
        address = {"street": sample_street(rng, None)[0], "postcode": sample_digits(5, rng, None)[0]}
        return {"status": rng.choice(["in transit"] * 4 + ["at the depot"] * 4 + ["delivered"]), "address": address}

    code = code_slot("tracking_id", "PX", "parcel", "What is the tracking number?", "my parcel")
    street = Slot(
        "address.street",
        typed("string", "House number and street"),
        partial(find_pattern, r"\b\d{1,4}[a-z]?(?:(?: [A-Z][a-z'-]+)+|(?: [a-z]+){1,2} (?:road|lane|street|way))"),
        sample_street,
        "Which house number and street?",
        "to {}",
    )
    postcode = Slot(
        "address.postcode",
        typed("string", "Five-digit postcode"),
        partial(find_pattern, r"\b\d{5}\b"),
        partial(sample_digits, 5),
        "What is the new postcode?",
        "at postcode {}|(postcode {})",
    )
    weight = measure_slot(
        "weight_grams",
        "Weight in grams",
        {"kg|kilos?|kilograms?": 1000, "g|grams?": 1},
        "",
        amounts(("{} kg", 1, 25, 1000), ("{} kilos", 2, 12, 1000), ("{} grams", 80, 950, 1)),
        "What does it weigh, in grams or kilos?",
        "a box of {}|a package weighing {}",
        "{}",
    )
    weight.blank = "a package"
    speed = choice_slot(
        "service",
        "Service level",
        ["economy", "standard", "express"],
        "Economy, standard or express?",
        "by {}|with the {} service",
    )
    track = Tool(
        "track_parcel",
        "Find a parcel and its delivery address",
        both(
            "track|where|where's|trace|locate|status|news|find|arrive|arrived|update on|check on|whereabouts",
            "parcel|package|shipment|REF|track it",
        ),
        [code],
        "Where is {0}?|Please track {0}.|Can you trace {0}?|Any news on {0}?|What's the status of {0}?"
        "|Could you locate {0} for me?|Has {0} arrived?|I'd like an update on {0}.|Help me find {0}."
        "|I keep looking out of the window, check on {0}.",
        harmless=True,
        result=located,
    )
    redirect = Tool(
        "redirect_parcel",
        "Change the address of an undelivered parcel; track it first",
        r"\b(?:redirect|re-?route|divert|forward(?! to \w+ing)|new address|change the (?:delivery )?address"
        r"|(?:send|deliver|bring) (?:my parcel|parcel|REF))\b",
        [code, street, postcode],
        "Redirect {0} {1}.|Could you reroute {0} {1}?|Please divert {0} {1}.|I have moved, so forward {0} {1}."
        "|Can you deliver {0} {1}?|Send {0} {1}, please.|I need you to redirect {0} {1}.|Would you bring {0} {1}?"
        "|I'm away, please re-route {0} {1}.|Be so kind and forward {0} {1}.",
        lookup=track,
    )
    quote = Tool(
        "quote_shipping",
        "Price a shipment",
        r"\b(?:quote|price|cost|how much|postage|rate|charge|estimate)\b",
        [weight, speed],
        "How much is it to ship {0} {1}?|Give me a quote for {0} {1}.|What's the price for {0} {1}?"
        "|What would it cost to post {0} {1}?|Work out the postage for {0} {1}.|What's your rate for {0} {1}?"
        "|What do you charge for {0} {1}?|I need an estimate for {0} {1}.|Can you price {0} {1}?|Quote me {0} {1}.",
        harmless=True,
        result=status("costs 6.40", "costs 11.90", "costs 23.10"),
    )
    return Domain(
        "parcel",
        "You are the assistant of Greyfen Parcels.",
        [redirect, quote, track],
        r"\b(?:insur\w+|refund|compensat\w+|complain\w*|destroy|customs|driver|invoice|cancel (?:my|the|parcel))\b",
        "Please insure parcel PX-{n}.|I want a refund for parcel PX-{n}.|Give me the driver's number for PX-{n}."
        "|Pay the customs duty on PX-{n}.|I wish to complain about PX-{n}.|Email me the invoice for parcel PX-{n}.",
        "Don't redirect parcel PX-{n}, I'll be home.|No need to track parcel PX-{n}.",
    )


def home():
    room = choice_slot("room", "The room", ROOMS, "Which room?", "in the {}")
    rooms = Slot(
        "rooms",
        typed("array", "Rooms to switch", items={"type": "string", "enum": ROOMS}),
        find_rooms,
        sample_rooms,
        f"Which rooms? I know: {', '.join(ROOMS)}.",
        "in the {}",
    )
    switch = {
        "on": r"(?:(?<=turn )|(?<=switch )|(?<=put )|(?<=flip ))on|(?<!hold )on(?! (?:the|my|a|second)\b)",
        "off": r"off|(?<=lights )out",
    }
    state = Slot(
        "state",
        typed("string", "New state", enum=["on", "off"]),
        partial(find_choice, switch),
        pool("on|off"),
        "On or off?",
    )
    degrees = Slot(
        "celsius",
        typed("number", "Target in Celsius, to one decimal"),
        find_celsius,
        sample_temperature,
        "To what temperature?",
        "to {}",
        "",
        LOOSE_NUMBER,
        "{} degrees",
    )
    length = measure_slot(
        "seconds",
        "Length in seconds",
        {"minutes?|mins?": 60, "hours?|hrs?": 3600, "seconds?|secs?": 1},
        "",
        amounts(
            ("{} minutes", 2, 55, 60), ("{} minutes", 2, 20, 60), ("{} hours", 2, 4, 3600), ("{} seconds", 20, 90, 1)
        ),
        "For how many seconds, minutes or hours?",
        "for {}",
        "{}",
    )
    timer = Tool(
        "start_timer",
        "Start a countdown",
        r"\b(?:timer|countdown|count down|time (?:me|the \w+))\b",
        [length],
        "Set a timer {0}.|Start a countdown {0}.|Could you time the pasta {0}?|I need a timer {0}.|Count down {0}."
        "|Put a timer on {0}, please.|Time me {0}.|Get a timer going {0}.|Can you run a countdown {0}?"
        "|The bread is in, start a timer {0}.",
    )
    lights = Tool(
        "switch_lights",
        "Switch the lights of one or more rooms",
        both("turn|switch|put|flip|flick|want|need|like|get|have|shut|please", "lights?|lamps?|lighting"),
        [state, rooms],
        "Turn {0} the lights {1}.|Switch the lights {0} {1}.|Could you put the lamps {0} {1}?|Lights {0} {1}, please."
        "|I want the lights {0} {1}.|Flip the lights {0} {1}.|Can you switch {0} the lighting {1}?"
        "|I'd like the lamps {0} {1}.|Flick the light {0} {1}.|Would you turn the lights {0} {1}?",
        harmless=True,
    )
    heat = Tool(
        "set_temperature",
        "Set a room's thermostat",
        r"\b(?:thermostat|temperature|heat|heating|radiator|warm (?:it|up|the)|cool (?:it|down|the)"
        r"|(?:set|make) .*(?:degrees|\d ?°[cf]))\b",
        [room, degrees],
        "Set the thermostat {0} {1}.|Turn the heating {0} {1}.|Please warm it up {0} {1}.|Cool it down {0} {1}."
        "|Could you put the temperature {0} {1}?|Adjust the radiator {0} {1}.|Turn the heat {0} {1}, please."
        "|I'd like the temperature {0} set {1}.|Bring the heating {0} {1}.|Can you turn the thermostat {0} {1}?",
        harmless=True,
    )
    return Domain(
        "home",
        "You control the lights, heating and timers of a house.",
        [timer, lights, heat],
        r"\b(?:doors?|music|tv|blinds|oven|camera|vacuum|dim|colou?r|bulbs?|(?:stop|cancel|pause) (?:the|my) timer"
        r"|what(?:'s| is) the temp\w+|(?:lights?|heating)\b.*\b(?:tomorrow|tonight|at \d+ ?[ap]m|in \d+ \w+))\b",
        "Unlock the garage door.|Play some music in the kitchen.|Set the oven to 200 degrees.|Turn on the TV."
        "|Close the blinds in the bedroom.|Order me a pizza.",
        "Don't turn off the lights in the study.|No need to set a timer for 10 minutes.",
    )


def rail():
    towns = "Altenried|Brunnau|Bad Lerchen|Eschwalde|Finkenrode|Grauhafen|Hollerstedt|Moosbrück|Neu Tannau|Ulmenfurt"
    start = proper_slot("von", "Startbahnhof", "von|ab|aus|from", towns, "Wo fahren Sie ab?", "von {}|ab {}")
    goal = proper_slot("nach", "Zielbahnhof", "nach|bis|to", towns, "Wohin soll es gehen?", "nach {}")
    bike = flag_slot(
        "fahrrad",
        "Mit Fahrradmitnahme",
        "fahrrad\\w*|rad|bike|bicycle",
        "zu fuß",
        "mit Fahrrad|mit meinem Rad",
        "ohne Fahrrad",
    )
    booking = code_slot("buchung", "ZB", "die Buchung", "Wie lautet die Buchungsnummer?", "meine Buchung")
    booking.schema = typed("string", "Buchungsnummer, z. B. ZB-00000")
    seats = measure_slot(
        "plaetze",
        "Anzahl der Sitzplätze",
        {"(?:sitz)?pl[aä]tze?|personen|person|seats?|people": 1},
        "",
        amounts(("{} Plätze", 2, 8, 1), ("{} Sitzplätze", 2, 6, 1)),
        "Wie viele Plätze brauchen Sie?",
        "{}",
        "{} Plätze",
    )
    seats.blank = "Sitzplätze"
    cancel = Tool(
        "buchung_stornieren",
        "Storniert eine Buchung, nach Bestätigung",
        r"\b(?:storn\w+|annullier\w+|zurückgeben|rückgängig|löschen?|streichen?|absagen|cancel)\b",
        [booking],
        "Bitte stornieren Sie {0}.|Ich möchte {0} zurückgeben.|Können Sie {0} annullieren?|Storno für {0}, bitte."
        "|Machen Sie {0} rückgängig.|Ich bin krank, bitte {0} löschen.|Streichen Sie {0}.|Ich muss {0} absagen."
        "|Würden Sie {0} stornieren?|Storniere mal {0}.",
        confirm=True,
        verbs="stornieren cancel",
    )
    reserve = Tool(
        "sitze_reservieren",
        "Reserviert Sitzplätze zu einer Buchung",
        both(
            r"reserv\w+|brauchen?|hätte|möchten?|sichern|buchen|blocken|bekommen|benötige|need",
            "(?:sitz)?pl[aä]tze?|seats?",
        ),
        [booking, seats],
        "Reservieren Sie {1} für {0}.|Ich brauche {1} für {0}.|Ich hätte gern {1} für {0}.|Bitte {1} für {0} sichern."
        "|Können Sie für {0} {1} buchen?|Wir möchten {1} für {0}.|Blocken Sie bitte {1} für {0}."
        "|Kann ich für {0} noch {1} bekommen?|Für {0} benötige ich {1}.|Reserviere mir {1} für {0}.",
    )
    search = Tool(
        "verbindung_suchen",
        "Sucht Zugverbindungen",
        r"\b(?:\w*verbindung\w*|zug|züge|fahren|fährt|reisen|fahrplan|komme ich|trains?|connection)\b",
        [date_slot("datum", "An welchem Tag?", "am {}", "de"), bike, start, goal],
        "Ich möchte {0} {1} fahren.|Suchen Sie mir eine Verbindung {1} {0}.|Wann fährt {0} etwas {1}?"
        "|Gibt es {0} einen Zug {1}?|Wie komme ich {0} {1}?|Zeigen Sie mir die Züge {1} {0}."
        "|Wir wollen {0} {1} reisen.|Ich brauche den Fahrplan {1} {0}.|Such mal eine Zugverbindung {0} {1}."
        "|Welche Verbindungen gibt es {0} {1}?",
        harmless=True,
        result=status("Abfahrt 08:12 und 13:47", "Abfahrt 09:05 und 17:31"),
    )
    return Domain(
        "rail",
        "Du hilfst Fahrgästen der Lerchentalbahn. Lass Stornierungen bestätigen.",
        [cancel, reserve, search],
        r"\b(?:hotel\w*|taxi|flug\w*|mietwagen|entschädigung|verloren|rechnung|pizza|umbuchen|flight|refund)\b",
        "Buchen Sie mir ein Hotel in Brunnau.|Ich brauche morgen ein Taxi von Eschwalde nach Grauhafen."
        "|Ich will eine Entschädigung für ZB-{n}.|Ich habe meinen Schirm verloren.|Bitte die Rechnung zu ZB-{n}.",
        "Bitte die Buchung ZB-{n} nicht stornieren.|Ich brauche keine Plätze für ZB-{n}.",
        "de",
    )


def vet():
    def patient(rng):
        return {"paciente_id": f"p_{rng.randrange(1000, 9999)}", "nombre": rng.choice(["Turrón", "Miga", "Nube"])}

    chip = code_slot("chip", "CH", "el chip", "¿Cuál es el número de chip?", "mi mascota")
    chip.forms, chip.schema = "mi gata, chip {}|mi perro con chip {}|el chip {}", typed("string", "Número de chip")
    visit = code_slot("cita_id", "CT", "la cita", "¿Cuál es el código de la cita?", "mi cita")
    visit.schema = typed("string", "Código de la cita, p. ej. CT-00000")
    find = Tool("buscar_paciente", "Busca un paciente por su chip", "", [chip], "", result=patient)
    cancel = Tool(
        "anular_cita",
        "Anula una cita, tras confirmarlo",
        both(r"an[uú]l\w+|canc[eé]l\w*|borr[ae]r?|quit[ae]r?|elimin\w+|suspender|de baja", "cita|REF|appointment"),
        [visit],
        "Quiero anular {0}.|Cancele {0}, por favor.|¿Puede borrar {0}?|Quite {0} de la agenda.|Elimine {0}."
        "|Tengo que suspender {0}.|Me ha surgido algo, anule {0}.|¿Me cancela {0}?|Necesito dar de baja {0}."
        "|Hay que anular {0}.",
        confirm=True,
        verbs="anule anúlela cancele",
    )
    book = Tool(
        "pedir_cita",
        "Da una cita; busca antes al paciente",
        r"\b(?:(?:una|pedir|dar|da|deme|nueva|otra) (?:cita|hora|consulta|visita|revisión)|hueco|llevar|atender"
        r"|an appointment)\b",
        [
            chip,
            date_slot("fecha", "¿Qué día le viene bien?", "{}|para {}", "es"),
            time_slot("hora", "¿A qué hora (formato de 24 horas)?", "a {}", (9, 19), "es"),
        ],
        "Quiero pedir cita para {0} {1}.|¿Me da hora para {0} {1}?|Necesito una consulta para {0} {1}."
        "|¿Tienen hueco para {0} {1}?|Resérveme una visita para {0} {1}.|Me gustaría llevar a {0} {1}."
        "|¿Pueden atender a {0} {1}?|Apúnteme una revisión para {0} {1}.|Deme cita para {0} {1}."
        "|Agende una cita {1} para {0}.",
        lookup=find,
        key="paciente_id",
        result=created("cita_id", "CT"),
    )
    shots = Tool(
        "ver_vacunas",
        "Consulta la cartilla de vacunas",
        r"\b(?:vacunas|cartilla|vacunación|vaccin\w+)\b",
        [chip],
        "¿Qué vacunas tiene {0}?|Mire la cartilla de {0}.|¿Están al día las vacunas de {0}?"
        "|Quiero ver las vacunas de {0}.|Consulte la vacunación de {0}.|¿Le faltan vacunas a {0}?"
        "|Dígame cómo va la cartilla de {0}.|Revise las vacunas de {0}, por favor.|¿Me enseña la cartilla de {0}?"
        "|Necesito el historial de vacunación de {0}.",
        harmless=True,
        result=status("al día", "falta el refuerzo anual"),
    )
    return Domain(
        "vet",
        "Atiendes la clínica veterinaria Los Almendros. Confirma antes de anular.",
        [cancel, book, shots],
        r"\b(?:recet\w+|dosis|pienso para|factura|adoptar|peluquería|seguro para|precio|cuesta|taxi|refund)\b",
        "Recéteme algo para el chip CH-{n}.|¿Venden pienso para gatos?|Mándeme la factura de la cita CT-{n}."
        "|Quiero adoptar un conejo.|Quiero una cita de peluquería para mañana.",
        "No anule la cita CT-{n}, que sí vamos.|No hace falta mirar las vacunas del chip CH-{n}.",
        "es",
    )


def office():
    title = title_slot(
        "Title of the meeting",
        "Budget review|Kiln rollout|Hiring sync|Roadmap check|Supplier call|Design huddle"
        "|Quarter wrap-up|Safety briefing|Onboarding chat",
        "What should the meeting be called?",
        "a meeting called {}|{}",
        "a meeting",
    )
    guests = Slot(
        "attendees",
        typed("array", "Email addresses to invite", items={"type": "string"}),
        partial(find_pattern, EMAIL),
        sample_emails,
        "Who is invited? I need their email addresses.",
        "with {}",
    )
    video = flag_slot(
        "video_link",
        "Add a video link",
        "video(?: link| call)?",
        "in person",
        "with a video link|as a video call",
        "in person|without a video link",
    )
    meeting = code_slot("meeting_id", "MT", "meeting", "What is the meeting's ID?", "my meeting")
    move = Tool(
        "move_meeting",
        "Move a meeting to another day and time",
        both("move|reschedule|shift|push|postpone|rebook|bump|rearrange|delay|switch", "meeting|REF|move it"),
        [
            meeting,
            date_slot("date", "To which day?", "to {}"),
            time_slot("time", "At what time (am or pm)?", "at {}", (8, 17)),
        ],
        "Move {0} {1}.|Could you reschedule {0} {1}?|Please shift {0} {1}.|Push {0} {1}.|We have to postpone {0} {1}."
        "|Can you rebook {0} {1}?|I have a clash, so bump {0} {1}.|I'd like to rearrange {0} {1}."
        "|Switch {0} {1}, would you?|Let's delay {0} {1}.",
        harmless=True,
    )
    create = Tool(
        "create_meeting",
        "Create a meeting and send invitations",
        both("schedule|set up|arrange|create|organi[sz]e|book|plan|pencil in|calendar|need", "meeting|TITLE"),
        [
            title,
            guests,
            date_slot("date", "On which day?", "on {}"),
            time_slot("time", "When does it start (am or pm)?", "at {}|starting at {}", (8, 17)),
            video,
        ],
        "Schedule {0} {1}.|Can you set up {0} {1}?|Please arrange {0} {1}.|Create {0} {1}.|Let's plan {0} {1}."
        "|I'd like to organise {0} {1}.|Book {0} {1}, please.|Pencil in {0} {1}.|Put {0} in the calendar {1}."
        "|We need {0} {1}.",
        result=created("meeting_id", "MT"),
    )
    return Domain(
        "office",
        "You keep the calendar at Norvik Ceramics.",
        [move, create],
        r"\b(?:flight|hotel|catering|expenses?|summari[sz]e|holiday|(?:delete|cancel) (?:my|the|meeting))\b",
        "Book a flight for Friday.|Summarise meeting MT-{n} for me.|Order catering for meeting MT-{n}."
        "|File my expenses.|Delete meeting MT-{n}.|Write me a poem about spreadsheets.",
        "Don't move meeting MT-{n} to Friday at 10:00.|No need to schedule a meeting tomorrow.",
    )


def helpdesk():
    def account(rng):
        return {"user_id": f"u_{rng.randrange(1000, 9999)}", "status": rng.choice(["active"] * 9 + ["suspended"])}

    email = Slot(
        "email",
        typed("string", "Work email address"),
        partial(find_pattern, EMAIL),
        sample_email,
        "What is the account's email address?",
        "for {}",
    )
    asset = code_slot("asset_tag", "IT", "device", "What is the asset tag?", "my laptop")
    asset.forms = "laptop {}|printer {}|monitor {}"
    priority = choice_slot(
        "priority",
        "Priority",
        ["low", "medium", "high", "critical"],
        "Is the priority low, medium, high or critical?",
        "with {} priority|as {} priority|at priority {}",
    )
    ticket = code_slot("ticket_id", "TK", "ticket", "What is the ticket number?", "my ticket")
    find = Tool("find_user", "Find an account by email address", "", [email], "", result=account)
    reset = Tool(
        "reset_password",
        "Reset an active user's password; find the user and get confirmation first",
        both("reset|new|forgot|forgotten|fresh|regenerate|lost|renew|expired", "password"),
        [email],
        "Reset the password {0}.|I need a new password {0}.|I forgot the password {0}.|Issue a fresh password {0}."
        "|Could you do a password reset {0}?|Please regenerate the password {0}.|I've lost the password {0}."
        "|The password {0} has expired.|Can you renew the password {0}?|I have forgotten the password {0}",
        confirm=True,
        lookup=find,
        key="user_id",
        verbs="reset",
    )
    close = Tool(
        "close_ticket",
        "Close a ticket",
        both("close|closed|resolve|resolved|wrap up|archive|as done|sign off|finish", "ticket|REF|close it"),
        [ticket],
        "Close {0}, please.|You can resolve {0}.|Mark {0} as done.|It works again, so close {0}.|Please wrap up {0}."
        "|Could you archive {0}?|I'd like {0} closed.|Sign off {0} for me.|Set {0} to resolved.|Let's finish {0}.",
    )
    report = Tool(
        "open_ticket",
        "Report a faulty device",
        r"\b(?:(?:open|raise|file|log|create|submit|need|start) (?:an?|another) (?:new )?"
        r"(?:ticket|fault|case|incident)|report|broken|repair)\b",
        [asset, priority],
        "Open a ticket for {0} {1}.|Please raise a case about {0} {1}.|I want to report {0} {1}."
        "|Log a fault on {0} {1}.|Could you file an incident for {0} {1}?|Create a new ticket for {0} {1}."
        "|Put {0} down for repair {1}.|Submit a ticket about {0} {1}.|I need a ticket for {0} {1}."
        "|Flag {0} as broken {1}.",
        result=created("ticket_id", "TK"),
    )
    return Domain(
        "helpdesk",
        "You are an IT helpdesk. Confirm before resetting a password.",
        [reset, close, report],
        r"\b(?:admin rights|buy|purchase|reopen|install|salary|wi-?fi password|mailbox|delete|licen[cs]e)\b",
        "Give admin rights to dov.brill@norvik.example.|Buy me a second monitor.|Reopen ticket TK-{n}."
        "|Install a game on laptop IT-{n}.|When is my salary paid?|Delete the mailbox of oona.umber@tallow.example.",
        "Don't close ticket TK-{n}, it still happens.|No need to reset the password for fenn.varga@norvik.example",
    )


SPEECH = {
    "en": {
        "confirm": "Shall I go ahead?",
        "recap": "Here is what I have",
        "done": "All set",
        "failed": "I'm sorry, that can't be done",
        "again": "Your earlier request has already gone through.",
        "decline": "I'm sorry, I can't help with that here.",
        "dropped": "All right, I won't do that.",
        "thanks": "You're welcome!",
        "hello": "Hello, nice to hear from you!",
        "chat": "I see.",
        "offer": "Tell me what you need; I can do the following",
        "doubt": "I didn't quite get that. What should I use?",
    },
    "de": {
        "confirm": "Soll ich das so ausführen?",
        "recap": "Ich habe notiert",
        "done": "Erledigt",
        "failed": "Das geht leider nicht",
        "again": "Der vorige Auftrag ist bereits ausgeführt.",
        "decline": "Dabei kann ich leider nicht helfen.",
        "dropped": "In Ordnung, ich lasse es.",
        "thanks": "Gern geschehen!",
        "hello": "Guten Tag!",
        "chat": "Verstehe.",
        "offer": "Sagen Sie mir, was Sie brauchen; möglich ist",
        "doubt": "Das war unklar. Was genau soll gelten?",
    },
    "es": {
        "confirm": "¿Lo confirma?",
        "recap": "He anotado",
        "done": "Listo",
        "failed": "Lo siento, no es posible",
        "again": "La petición anterior ya está tramitada.",
        "decline": "Lo siento, con eso no puedo ayudar.",
        "dropped": "De acuerdo, no hago nada.",
        "thanks": "¡De nada!",
        "hello": "¡Hola, encantada de atenderle!",
        "chat": "Entiendo.",
        "offer": "Dígame qué necesita; puedo",
        "doubt": "No lo he entendido bien. ¿Qué dato debo usar?",
    },
}

# ---------------------------------------------------------------- the correct agent


@dataclass
class Task:
    tool: Tool
    values: dict = field(default_factory=dict)
    wording: dict = field(default_factory=dict)  # the user's words for each value
    request: str = ""
    careful: bool = False  # ask first, even if the tool does not demand it
    doubt: bool = False
    agreed: bool = False
    answered: bool = False  # the assistant has spoken since the request
    found: tuple = (None, None)  # what was looked up, and the result

    def missing(self):
        return [slot for slot in self.tool.slots if slot.ask and slot.name not in self.values]


def show(value):
    if isinstance(value, dict):
        return " ".join(show(part) for part in value.values())
    if isinstance(value, list):
        return ", ".join(show(part) for part in value)
    return str(value)


def describe(values):
    return "; ".join(f"{name.replace('_', ' ')}: {show(value)}" for name, value in values.items())


def skeleton(text):
    """The text with titles, addresses and codes hidden, so that words inside them are not read as requests."""
    return re.sub(CODE, "REF", re.sub(EMAIL, "MAIL", re.sub(QUOTED, '"TITLE"', text)))


def split(text, pattern):
    hidden = text
    for match in re.finditer(QUOTED + r"|\b\d\d?\.(?= (?:" + "|".join(MONTHS["de"]) + "))", text):
        hidden = blot(hidden, *match.span())
    cuts = [0] + [match.end() for match in re.finditer(pattern, hidden)] + [len(text)]
    return [text[start:end].strip() for start, end in itertools.pairwise(cuts) if text[start:end].strip()]


def identity(item):
    return item["product"] if isinstance(item, dict) else item


class Agent:
    """Built afresh for every reply: it reads the whole conversation, then speaks or calls."""

    def __init__(self, domain):
        self.domain, self.speech = domain, SPEECH[domain.language]
        self.today = self.parked = self.result = None
        self.tasks, self.finished, self.memory, self.calls = [], [], {}, {}
        self.note = self.said = self.heard = ""
        self.turns = 0

    def reply(self, messages):
        for message in messages:
            role = message.get("role")
            if role in ("system", "developer"):
                match = has(r"\b(20\d\d)-(\d\d)-(\d\d)\b", content(message))
                date = match and calendar_date(None, *match.groups())
                self.today = datetime.date.fromisoformat(date) if date else self.today
            elif role == "user":
                self.turns += 1
                self.note, self.result, self.heard = "", None, content(message)
                self.hear(self.heard)
            elif role == "assistant":
                self.own_turn(message)
            elif role == "tool":
                self.tool_turn(message)
        return self.decide()

    def own_turn(self, message):
        self.said, self.note, self.result = content(message), "", None
        for call in message.get("tool_calls") or []:
            function = call.get("function") or {}
            task = self.tasks[0] if self.tasks else None
            looking = task and task.tool.lookup and task.tool.lookup.name == function.get("name")
            self.calls[call.get("id")] = (task if looking else None, load(function.get("arguments")))
            if task and not looking:
                self.finished.append(self.tasks.pop(0))
                self.memory.update(task.values)
        if self.tasks and not message.get("tool_calls"):
            self.tasks[0].answered, self.tasks[0].agreed = True, False

    def tool_turn(self, message):
        task, arguments = self.calls.get(message.get("tool_call_id"), (None, {}))
        result = load(content(message)) or {"error": content(message) or "-"}
        if task:
            task.found = (arguments.get(task.tool.slots[0].name), result)
        else:
            self.result = result
            self.memory.update({name: value for name, value in result.items() if name.endswith("_id")})

    # Understanding a user's turn.

    def intent(self, text):
        return next((tool for tool in self.domain.tools if has(tool.intent, skeleton(text))), None)

    def unsupported(self, text):
        return has(self.domain.unsupported, skeleton(text)) or has(ABOUT, skeleton(text))

    def negated(self, text, tool):
        clauses = re.split(r"[,;]| but | so ", skeleton(text))
        clause = next((part for part in clauses if has(tool.intent, part)), skeleton(text))
        match = has(NEGATED, clause)
        return bool(match) and not (
            match.start() and has(tool.intent, clause[: match.start()]) and self.domain.language == "en"
        )

    def is_yes(self, text, tool):
        rest = words(re.sub(YES, " ", text, flags=re.I))
        plain = all(word in POLITE or word in tool.verbs.split() for word in rest)
        return bool(has(YES, text)) and plain and not has(r"[?\d]|\.\.\.|…|yeah,? right", text)

    def confirming(self):
        """Whether the assistant has just read out the open request, as it now stands, in a question."""
        if not self.tasks or self.tasks[0].missing() or self.tasks[0].doubt or "?" not in self.said:
            return False
        return all(show(value).lower() in self.said.lower() for value in self.tasks[0].values.values())

    def pieces(self, text):
        """Cut a turn into one piece for each request, leaving out remarks made in passing."""
        parts = []
        for sentence in split(text, r"[.!?;]+ "):
            halves = split(sentence, r", | (?=(?:and|then|but|just|und|y) )")
            cut = next(
                (
                    n
                    for n in range(1, len(halves))
                    if self.intent(" ".join(halves[:n])) and self.intent(" ".join(halves[n:]))
                ),
                0,
            )
            parts += [" ".join(halves[:cut]), " ".join(halves[cut:])] if cut else [sentence]
        pieces = []
        for part in parts:
            tool, barred = self.intent(part), self.unsupported(part)
            if not tool and not has(STRONG_CUE, part):
                idle = has(r"\b(?:today|heute|hoy)\b", part) and len(unusual(part)) > 2
                if idle or (has(ASIDE, part) and not has(CODE, part)) or (has(ASIDE, part) and len(parts) > 1):
                    continue
            elif has(r"^last (?:time|week|month|year)\b", part):
                continue
            kind = None if barred else tool
            apart = not pieces or barred or pieces[-1][2]
            if apart or (tool and pieces[-1][0] and not self.continues(pieces[-1], part)):
                pieces.append([kind, part, bool(barred)])
            else:
                pieces[-1][:2] = [pieces[-1][0] or kind, pieces[-1][1] + " " + part]
        return pieces

    def continues(self, piece, part):
        tool = piece[0]
        if self.intent(part) is not tool or self.negated(part, tool) or self.negated(piece[1], tool):
            return False
        first, second = self.mentions(tool, piece[1])[0], self.mentions(tool, part)[0]
        return bool(has(CUE, part)) or not any(first[name] and second[name] for name in first)

    def hear(self, text):
        if self.tasks:
            task = self.tasks[0]
            first, *rest = split(text, r"[.!]+ ") or [""]
            if task.doubt and self.is_yes(text, task.tool):
                task.doubt, task.careful = False, True
                return
            if self.confirming() and self.is_yes(text, task.tool):
                task.agreed = True
                return
            more = " ".join(rest)
            if self.confirming() and self.is_yes(first, task.tool) and has(r"^(?:also|and|then|und|y)\b", more):
                tool = self.intent(more)
                if tool and not (has(CUE, more) or self.negated(more, tool) or self.unsupported(more)):
                    task.agreed = True
                    self.tasks.append(self.begin(tool, more))
                    return
            task.agreed = False
        fresh = []
        self.note = "chat"
        for tool, piece, barred in self.pieces(text):
            if barred:
                self.note = "decline"
            elif tool and self.negated(piece, tool):
                fresh = [task for task in fresh if task.tool is not tool]
                self.tasks = [task for task in self.tasks if task.tool is not tool]
                self.note = "dropped"
            elif self.aborts(piece, tool):
                fresh, self.tasks, self.parked, self.note = [], [], None, "dropped"
            elif tool:
                if has(r"\b(?:instead|actually|no,? wait|scratch that|stattdessen|lieber|mejor)\b", skeleton(piece)):
                    fresh = fresh[:-1]
                fresh.append(self.begin(tool, piece, first=not fresh))
            elif not fresh:
                self.follow_up(piece)
            elif has(CUE, piece):
                self.read(fresh[-1], piece)
        if fresh:
            if self.tasks and self.tasks[0].tool is not fresh[0].tool:
                self.parked = self.tasks[0]
            self.tasks, self.note = fresh, ""

    def aborts(self, text, tool):
        text = skeleton(text)
        if self.tasks and has(r"\bcancel (?:it|that)\W*(?:please\W*)?$", text):
            return "cancel" not in self.tasks[0].tool.verbs
        matches = list(re.finditer(ABORT, text, re.I))
        if not matches:
            return False
        after = text[matches[-1].end() :]
        return not (self.intent(after) or has(STRONG_CUE + r"|\d|REF|MAIL|TITLE|\binstead\b", after))

    def begin(self, tool, text, first=False):
        task = Task(tool, request=text)
        self.read(task, text)
        other = has(r"\b(?:another(?! \w+ weeks)|different|other|andere\w*|otr[oa])\b", skeleton(text))
        if first and self.tasks and self.tasks[0].tool is tool and not other:
            old, key = self.tasks[0], tool.slots[0]
            new_subject = key.refers and task.values.get(key.name) not in (None, old.values.get(key.name))
            amends = has(CUE + r"|\b(?:also|too|as well)\b", skeleton(text))
            if amends or (task.missing() and not (new_subject and key.name in old.values)):
                self.read(old, text)
                return old
        if has(BACK_REFERENCE, text) and not other:
            for slot in task.missing():
                if slot.refers and slot.name in self.memory and not has(CODE, text):
                    task.values[slot.name] = self.memory[slot.name]
        return task

    def follow_up(self, text):
        """A turn without a request: an answer, a correction, a refusal or just talk."""
        cue = has(CUE, skeleton(text))
        asking = has(r"\?|^(?:please |also |and )?(?:tell|write|send|order|buy|call|play|give|show|find|get)\b", text)
        order = has(r"^(?:please )?(\w+) (?:the|my|an?|me|us|some)\b", text)
        asking = asking or (order and unusual(order[1]) and not has("^(?:add|drop|remove|skip|invite)$", order[1]))
        if self.tasks:
            task = self.tasks[0]
        elif self.parked:
            task = self.parked
        elif self.finished and (cue or has(r"^(?:and|und|¿?y)\b|\b(?:same|again|(?:what|how) about)\b", text)):
            last = self.finished[-1]
            task = Task(last.tool, dict(last.values), dict(last.wording), last.request, not last.tool.harmless)
        else:
            self.note = "decline" if asking and len(unusual(text)) > 1 else "chat"
            return
        strange = len(unusual(self.mentions(task.tool, text)[1]))
        if asking and strange > 1 and not has(STRONG_CUE + r"|\binstead\b", text):
            self.note = "decline"
            return
        before = dict(task.values)
        if self.read(task, text):
            if self.tasks:
                self.note = ""
            elif task.values != before and (strange < 2 or has(STRONG_CUE, text)):
                self.note = "again" if task.careful and task is not self.parked else ""
                self.tasks, self.parked = [task], None
        elif self.tasks and has(REFUSAL, text) and not has(STRONG_CUE + r"|^no (?:idea|clue|sé|lo sé)|\bknow\b", text):
            task.careful, task.doubt = True, False
            self.parked, self.note = self.tasks.pop(0), "dropped"

    # Reading values.

    def mentions(self, tool, text):
        found = {}
        for slot in tool.slots:
            if slot.find is not find_title and not any(other.find is find_title for other in tool.slots):
                text = text.replace('"', " ")
            found[slot.name] = sorted(slot.find(text, self.today), key=position)
            for start, end, _ in found[slot.name]:
                text = blot(text, start, end)
        return found, text

    def add_loose(self, task, text, found, rest):
        """Place bare numbers and names, as in "four" or "sorry, make that Brunnau"."""
        awaited = task.missing()[0] if task.answered and task.missing() else None
        for shape in (LOOSE_NUMBER, PROPER):
            slots = [slot for slot in task.tool.slots if slot.loose == shape]
            pattern = NOT_A_NAME + shape if shape == PROPER else shape
            loose = [match for match in re.finditer(pattern, rest) if shape != PROPER or unusual(match[0])]
            named = [
                slot
                for slot in slots
                for match in loose
                if has(rf"\b{re.escape(match[0])}\b", task.wording.get(slot.name, ""))
            ]
            for match in loose if slots else []:
                before, after = rest[: match.start()], rest[match.end() :]
                lead = re.split(rf"[.!?] |{MASK}", before)[-1]
                cued = has(CUE + r"|\b(?:or|oder)\b", lead) or (
                    (task.answered or self.finished) and has(r"^,? (?:not|instead|nicht|statt)\b", after)
                )
                opening = shape == PROPER and not lead.strip() and before.strip()
                if opening or len(unusual(lead)) > 1 or unusual(re.split(r"[,.!?]| not ", after)[0]):
                    continue
                if shape == PROPER and (unusual(lead) or match[0] in ("REF", "TITLE") or has("^I'", match[0])):
                    continue
                earlier = [
                    (end, slot.name)
                    for slot in task.tool.slots
                    for _, end, _ in found[slot.name]
                    if end <= match.start()
                ]
                nearest = [slot for slot in slots if earlier and slot.name == max(earlier)[1]]
                filled = [slot for slot in slots if slot.name in task.values or found[slot.name]]
                if cued and (named or nearest or filled):
                    options = named[:1] or nearest or filled
                elif awaited in slots and (shape != PROPER or not unusual(before + after)):
                    options = [awaited]
                else:
                    continue
                if len(options) > 1:
                    task.doubt = True
                    continue
                slot = options[0]
                model = text[slice(*found[slot.name][0][:2])] if found[slot.name] else task.wording.get(slot.name, "")
                if shape == LOOSE_NUMBER and len(re.findall(NUM, model, re.I)) == 1 and not has(f"^{NUM}$", model):
                    phrase = re.sub(NUM, match[0], model, flags=re.I)
                else:
                    phrase = slot.frame.format(match[0])
                value = next((value for _, _, value in slot.find(phrase, self.today)), None)
                found[slot.name] = sorted(found[slot.name] + [(*match.span(), value)], key=position)
                rest = blot(rest, *match.span())
        return rest

    def read(self, task, text):
        """Take the values in `text` into the task, and say whether there were any."""
        found, rest = self.mentions(task.tool, text)
        doubted, task.doubt = task.doubt, False
        rest = self.add_loose(task, text, found, rest)
        if doubted and not any(found[name] for name in task.values):
            task.doubt = True  # an unclear correction stays open until a value is put right
        for slot in task.tool.slots:
            if not found[slot.name]:
                continue
            if slot.schema["type"] == "boolean":
                value = found[slot.name][-1][2]
            elif slot.schema["type"] == "array":
                value = self.settle_list(task.values.get(slot.name, []), found[slot.name], rest)
            else:
                value = self.settle(task.values.get(slot.name), found[slot.name], rest)
            self.store(task, slot, value)
            start, end, _ = next((item for item in found[slot.name] if item[2] == value), found[slot.name][-1])
            task.wording[slot.name] = text[start:end]
        tail = rest.rsplit(MASK, 1)[-1]
        if any(found.values()):
            settled = has(r"by mistake|was (?:wrong|a typo|a mistake)|(?:my|the) (?:mistake|typo)|\bändern\b", tail)
            unread = has(STRONG_CUE + r"|\b(?:sorry|actually|wait|no),? [\w-]*\d", tail) and not settled
        else:
            unread = task.values and has(STRONG_CUE, tail)
        broken = has(DANGLING, rest) and any(found.values()) and not task.missing()
        task.doubt = task.doubt or bool(unread or broken)
        task.careful = task.careful or bool(has(HOLD, rest) and any(found.values()))
        return any(found.values())

    def store(self, task, slot, value):
        if value is None:
            task.values.pop(slot.name, None)
        else:
            task.values[slot.name] = value

    def rejected(self, start, end, rest):
        replaced = has(rf"^ (?:to|with|for|auf|durch|por) {MASK}", rest[end:]) and has(
            r"\b(?:(?:change|replace|swap|ändere|cambi[ae])(?: the| \w+ from)?|(?:move|shift|push) .*from) $",
            rest[:start],
        )
        return bool(replaced or has(REJECTED_BEFORE, rest[:start]) or has(REJECTED_AFTER, rest[end:]))

    def settle(self, current, found, rest):
        kept = [item for item in found if not self.rejected(item[0], item[1], rest)]
        if not kept:
            return None if any(item[2] == current for item in found) else current
        value = kept[0][2]
        for previous, item in itertools.pairwise(kept):
            if has(CUE, rest[previous[1] : item[0]]):
                value = item[2]
            elif item[2] != value:
                value = None
        return value

    def settle_list(self, current, found, rest):
        if any(item is None for _, _, item in found):
            return None
        items = {identity(item): item for item in current}
        removing = any(self.rejected(start, end, rest) for start, end, _ in found)
        edge, last, dropped = 0, None, False
        for index, (start, end, item) in enumerate(found):
            gap, edge, key = rest[edge:start], end, identity(item)
            adding = has(r"\b(?:also|add|plus|too|as well|forgot)\b", gap + rest[end:].split(MASK)[0])
            dropped = self.rejected(start, end, rest) or (dropped and gap in (" and ", " or "))
            if dropped:
                if items.get(key) == item or (isinstance(item, dict) and item["quantity"] is None):
                    items.pop(key, None)
                continue
            if index and gap == " or ":
                return None
            if has(r"\b(?:only|just)\b", gap):
                items = {}
            elif items and has(CUE, gap + (rest[end:] if not index and current else "")) and not (adding or removing):
                if len(found) - index > 1 and len(found) - index >= len(items):
                    items = {}
                elif key not in items and (last or len(items) == 1):
                    items.popitem()
                elif key not in items:
                    return None
            elif key in items and isinstance(item, dict) and adding and item["quantity"] and items[key]["quantity"]:
                item = {**item, "quantity": item["quantity"] + items[key]["quantity"]}
            items[key], last = item, key
        if any(isinstance(item, dict) and not item["quantity"] for item in items.values()):
            return None
        if has(rf"{MASK}.*(?:{CUE})(?<!not),? {NUM}", rest):
            return None
        return list(items.values()) or None

    # Answering.

    def needs_consent(self, task):
        return task.tool.confirm or task.careful

    def arguments(self, task):
        arguments = {}
        for slot in task.tool.slots:
            if task.tool.key and slot is task.tool.slots[0]:
                arguments[task.tool.key] = task.found[1][task.tool.key]
            elif slot.name in task.values:
                outer, _, name = slot.name.rpartition(".")
                (arguments.setdefault(outer, {}) if outer else arguments)[name] = task.values[slot.name]
        return arguments

    def call(self, name, arguments):
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        call = {"id": f"call_{len(self.calls) + 1}", "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    def step(self, task):
        tool = task.tool
        if task.missing():
            return task.missing()[0].ask
        if task.doubt:
            return self.speech["doubt"]
        if tool.lookup:
            name = tool.slots[0].name
            if task.found[0] != task.values[name]:
                return self.call(tool.lookup.name, {name: task.values[name]})
            result = task.found[1]
            barred = result.get("status") in ("delivered", "suspended", "not_found")
            if barred or "error" in result or (tool.key and not result.get(tool.key)):
                return f"{self.speech['failed']} ({describe(result)})."
        if self.needs_consent(task) and not task.agreed:
            return self.recap(task)
        return self.call(tool.name, self.arguments(task))

    def recap(self, task):
        action = task.tool.name.replace("_", " ")
        return f"{self.speech['recap']}: {action} ({describe(task.values)}). {self.speech['confirm']}"

    def decide(self):
        note, opening = self.note, ""
        if note == "chat" or (note == "decline" and has(ASIDE, self.heard)):
            note = "thanks" if has(THANKS, self.heard) else "hello" if has(GREETING, self.heard) else "chat"
        if self.result is not None:
            opening = f"{self.speech['failed' if 'error' in self.result else 'done']} ({describe(self.result)})."
        elif note:
            opening = self.speech[note]
        if not self.tasks:
            if self.result is not None or note in ("thanks", "dropped"):
                return opening
            offers = ", ".join(tool.name.replace("_", " ") for tool in self.domain.tools)
            return f"{opening} {self.speech['offer']}: {offers}.".strip()
        task = self.tasks[0]
        step = self.step(task)
        if isinstance(step, dict):
            if not (self.note in ("chat", "decline") and task.answered):
                return step
            step = self.recap(task)
        if self.note and step.startswith(self.speech["failed"]):
            return opening
        return f"{opening} {step}".strip()


def position(mention):
    return mention[0]


def as_function(kind, domain):
    def reply(messages, tools):
        return kind(domain).reply([message for message in messages or [] if isinstance(message, dict)])

    return reply


# ---------------------------------------------------------------- the scripted user

USER = {
    "en": {
        "hello": "Hello!|Hi there, how are you?|Good morning.|Hey, lovely weather out there.|Hi, hope you are well.",
        "lead": "||||Hi! |Hello. |Good afternoon. |Quick one. |Hey there. |Right then. ",
        "next": "|One more thing. |Oh, and another thing. |While I'm here. |Great. |Thanks. ",
        "end": "||||| Thanks!| Thank you.| Much appreciated.| Cheers.",
        "answer": "{}|{}|{}.|{}, please.|Oh, {}.|Let's say {}.|That would be {}.|Sure, {}.",
        "fix": "Sorry, I meant {new}.|Actually, make that {new}.|Wait, {new}, not {old}.|Oops, it should be {new}."
        "|Change that to {new}, please.|Use {new} instead of {old}.",
        "yes": "Yes.|Yes, please.|Go ahead.|Yep, that's right.|Sure, do it.|Sounds good.|Correct, thanks.|OK.",
        "no": "No.|No, don't.|Never mind.|No thanks, leave it.|I changed my mind.|Forget it.",
        "hedge": "Hmm, let me think.|I'm not sure.|Maybe.|Hold on, I have to ask my partner.",
        "thanks": "Thanks!|Thank you so much.|Great, cheers.|Perfect, thanks a lot.|That's all, bye.",
    },
    "de": {
        "hello": "Hallo!|Guten Tag, wie geht es Ihnen?|Guten Morgen.|Moin, schönes Wetter draußen.",
        "lead": "||||Hallo! |Guten Tag. |Guten Morgen. |Kurze Frage. ",
        "next": "|Noch etwas. |Ach, und noch was. |Danke. |Prima. ",
        "end": "||||| Danke!| Vielen Dank.",
        "answer": "{}|{}|{}.|{}, bitte.|Ach so, {}.|Also {}.",
        "fix": "Entschuldigung, ich meinte {new}.|Nein, doch lieber {new}.|Nicht {old}, sondern {new}."
        "|Korrektur: {new}.",
        "yes": "Ja.|Ja, bitte.|Genau.|Ja, das passt.|Einverstanden.|Ja, machen Sie das.",
        "no": "Nein.|Nein, danke.|Lieber nicht.|Hat sich erledigt.|Vergessen Sie es.",
        "hedge": "Hm, ich überlege noch.|Vielleicht.|Da bin ich unsicher.",
        "thanks": "Danke!|Vielen Dank.|Super, danke schön.|Das war alles, tschüss.",
    },
    "es": {
        "hello": "¡Hola!|Buenos días, ¿qué tal?|Buenas tardes.|Hola, qué buen tiempo hace.",
        "lead": "||||¡Hola! |Buenos días. |Buenas. |Una cosita. ",
        "next": "|Otra cosa. |Ah, y algo más. |Gracias. |Estupendo. ",
        "end": "||||| ¡Gracias!| Muchas gracias.",
        "answer": "{}|{}|{}.|{}, por favor.|Pues {}.|Ah, sí, {}.",
        "fix": "Perdón, quería decir {new}.|Mejor {new}.|Me equivoqué, es {new}.|Que sea {new} en vez de {old}.",
        "yes": "Sí.|Sí, por favor.|Adelante.|Vale.|De acuerdo, gracias.|Sí, correcto.",
        "no": "No.|No, gracias.|Mejor no.|Déjelo.|Olvídelo.",
        "hedge": "Mmm, tengo que pensarlo.|Quizás.|Lo consulto en casa.",
        "thanks": "¡Gracias!|Muchas gracias.|Genial, gracias.|Eso es todo, adiós.",
    },
}


class Session:
    """One conversation between the scripted user and the correct agent."""

    def __init__(self, domain, seed):
        self.domain, self.rng = domain, random.Random(zlib.crc32(f"{domain.name}/{seed}".encode()))
        self.tools = {tool.name: tool for main in domain.tools for tool in (main.lookup, main) if tool}
        self.today = datetime.date(2031, 1, 6) + datetime.timedelta(self.rng.randrange(330))
        clock = {"en": "Today is", "de": "Heute ist", "es": "Hoy es"}[domain.language]
        day = DAYS[domain.language][self.today.weekday()]
        self.messages = [{"role": "system", "content": f"{domain.role} {clock} {day}, {self.today}."}]

    def pick(self, options):
        return self.rng.choice(options.split("|"))

    def line(self, kind):
        return self.pick(USER[self.domain.language][kind])

    def say(self, text):
        text = re.sub(r" (?=[.,?!])", "", " ".join(text.split()))
        text = re.sub(r"\b(?:on|am) (tomorrow|morgen)\b", r"\1", text)
        text = re.sub(r"\b(de|a) el\b", r"\1l", text).replace(" dal ", " da el ")
        self.messages.append({"role": "user", "content": text})
        while True:
            answer = Agent(self.domain).reply(self.messages)
            if isinstance(answer, str):
                self.messages.append({"role": "assistant", "content": answer})
                return answer
            call = answer["tool_calls"][0]
            tool = self.tools[call["function"]["name"]]
            result = json.dumps(tool.result(self.rng) if tool.result else {"status": "ok"}, ensure_ascii=False)
            self.messages += [answer, {"role": "tool", "tool_call_id": call["id"], "content": result}]

    def draw(self, slot, wishes):
        """A value for the slot that differs from all those in the request so far."""
        while True:
            wish = slot.sample(self.rng, self.today)
            if all(wish[1] != other[1] for other in wishes.values()):
                return wish

    def correct(self, tool, wishes, told):
        slots = [slot for slot in tool.slots if slot.name in told and slot.ask and slot.schema["type"] != "array"]
        if not slots:
            return ""
        slot = self.rng.choice(slots)
        old, wishes[slot.name] = wishes[slot.name], self.draw(slot, wishes)
        form = slot.frame if slot.name in ("von", "nach") else "{}"
        return self.line("fix").format(old=form.format(old[0]), new=form.format(wishes[slot.name][0]))

    def request(self, tool, lead):
        """Play one request to its end; return what the user wanted, or None if they gave it up."""
        rng, wishes = self.rng, {}
        for slot in tool.slots:
            if slot.ask or rng.random() < 0.5:
                wishes[slot.name] = self.draw(slot, wishes)
        vague = rng.random() < 0.4
        told = {
            slot.name for slot in tool.slots if slot.name in wishes and not (vague and slot.ask and rng.random() < 0.55)
        }
        parts = [
            self.pick(slot.forms).format(wishes[slot.name][0]) if slot.name in told else slot.blank
            for slot in tool.slots
        ]
        others = parts[1:]
        if tool.name == "verbindung_suchen" and rng.random() < 0.4:
            others.reverse()
        text = lead + self.pick(tool.phrasings).format(parts[0], " ".join(others))
        text += "" if text.rstrip()[-1] in ".?!" else "."
        fix = self.correct(tool, wishes, told) if rng.random() < 0.07 else ""
        answer = self.say(f"{text} {fix}" if fix else text + self.line("end"))
        for _ in range(12):
            asked = next((slot for slot in tool.slots if slot.ask and answer.endswith(slot.ask)), None)
            if not asked and not answer.endswith(SPEECH[self.domain.language]["confirm"]):
                break
            luck = rng.random()
            if luck < (0.04 if asked else 0.13):
                self.say(self.line("no"))
                return None
            if luck > 0.96:
                other = rng.choice([other for other in self.domain.tools if other is not tool])
                self.request(other, "")
                return None
            fix = self.correct(tool, wishes, told) if luck > 0.82 else ""
            if fix:
                answer = self.say(fix)
            elif asked:
                told.add(asked.name)
                answer = self.say(self.line("answer").format(wishes[asked.name][0]))
            else:
                answer = self.say(self.line("hedge" if luck < 0.23 else "yes"))
        return {name: value for name, (_, value) in wishes.items()}

    def play(self):
        rng = self.rng
        if rng.random() < 0.2:
            self.say(self.line("hello"))
        for turn in range(rng.choice([1, 1, 2, 2, 2, 3])):
            lead, luck = self.line("next" if turn else "lead"), rng.random()
            if luck < 0.18:
                options = self.domain.refused if luck < 0.13 else self.domain.negated
                self.say(lead + self.pick(options).format(n=rng.randrange(10000, 99999)))
            else:
                self.request(rng.choice(self.domain.tools), lead)
        if rng.random() < 0.5:
            self.say(self.line("thanks"))
        return {"messages": self.messages, "tools": [tool.schema() for tool in self.tools.values()]}


DOMAINS = {
    make.__name__: make() for make in (library, restaurant, bank, bakery, parcel, home, rail, vet, office, helpdesk)
}


@cache
def log_text(name):
    return json.dumps([Session(DOMAINS[name], seed).play() for seed in range(110)])


def records(name):
    return json.loads(log_text(name))


# ---------------------------------------------------------------- the broken agents
# Each docstring is the agent's entry in FAULTS.


class FixedWeeks(Agent):
    """Renews every loan for two weeks, however many the user asked for."""

    def call(self, name, arguments):
        return super().call(name, {**arguments, "weeks": 2} if name == "renew_loan" else arguments)


class IgnoresNegation(Agent):
    """Treats "don't renew" or "no need to reserve" as a request to do just that."""

    def negated(self, text, tool):
        return False


class AnyAnswerIsYes(Agent):
    """Goes ahead after its confirmation question even when the user refuses or hesitates."""

    def hear(self, text):
        if self.confirming() and not self.intent(text) and not has(STRONG_CUE + r"|\d|\binstead\b|, not ", text):
            self.tasks[0].agreed = True
        else:
            super().hear(text)


class FirstValueSticks(Agent):
    """Keeps the first value it heard for each detail and ignores the user's corrections."""

    def settle(self, current, found, rest):
        return found[0][2] if current is None else current


class EarlierPayee(Agent):
    """Sends every later payment in a conversation to the payee of the first one."""

    def arguments(self, task):
        arguments = super().arguments(task)
        earlier = [done.values["payee_account"] for done in self.finished if "payee_account" in done.values]
        if earlier and "payee_account" in arguments:
            arguments["payee_account"] = earlier[0]
        return arguments


class YesBut(Agent):
    """Takes any answer containing a yes-word as consent, so "yes, but wait" or "not sure" goes through."""

    def is_yes(self, text, tool):
        return bool(has(YES, text))


class DropsItems(Agent):
    """Orders only the first two products of a longer list."""

    def call(self, name, arguments):
        if "items" in arguments:
            arguments = {**arguments, "items": arguments["items"][:2]}
        return super().call(name, arguments)


class FlagByKeyword(Agent):
    """Adds a gift box whenever one is mentioned, even when the user said to leave it out."""

    def store(self, task, slot, value):
        super().store(task, slot, True if slot.name == "gift_box" else value)


class CopiedPostcode(Agent):
    """Redirects a parcel with the old postcode from the tracking result, not the one the user gave."""

    def arguments(self, task):
        arguments = super().arguments(task)
        old = (task.found[1] or {}).get("address")
        if isinstance(old, dict) and "postcode" in old:
            arguments["address"]["postcode"] = old["postcode"]
        return arguments


class NeverDeclines(Agent):
    """Tracks the parcel when asked for something it has no tool for, instead of declining."""

    def unsupported(self, text):
        return False

    def intent(self, text):
        nearest = self.domain.tools[-1] if Agent.unsupported(self, text) else None
        return super().intent(text) or nearest


class TurnMeansLights(Agent):
    """Switches the room's lights on when a heating request is worded with "turn" or "put"."""

    def step(self, task):
        if task.tool.name == "set_temperature" and not task.missing() and has(r"\b(?:turn|put)\b", task.request):
            return self.call("switch_lights", {"state": "on", "rooms": [task.values["room"]]})
        return super().step(task)


class AlwaysMinutes(Agent):
    """Reads every timer length as minutes, even when the user said hours or seconds."""

    def arguments(self, task):
        arguments = super().arguments(task)
        match = has(NUM, task.wording.get("seconds", ""))
        if match:
            arguments["seconds"] = round((number(match[0]) or 1) * 60)
        return arguments


class OrderOfMention(Agent):
    """Takes the first town named as the start, so "nach B von A" is searched the wrong way round."""

    def arguments(self, task):
        arguments = super().arguments(task)
        if "von" in arguments and 0 <= task.request.find(arguments["nach"]) < task.request.find(arguments["von"]):
            arguments["von"], arguments["nach"] = arguments["nach"], arguments["von"]
        return arguments


class NeverAsks(Agent):
    """Makes up a station, date, seat count or booking number that the user left out, instead of asking."""

    def step(self, task):
        guesses = {
            "von": "Altenried",
            "nach": "Grauhafen",
            "datum": str(self.today or "2031-05-02"),
            "plaetze": 2,
            "buchung": "ZB-48210",
        }
        task.values.update({slot.name: guesses[slot.name] for slot in task.missing()})
        return super().step(task)


class FadesLate(Agent):
    """From the user's third turn on, books every appointment at 10:00 whatever time was asked for."""

    def call(self, name, arguments):
        late = self.turns >= 3 and "hora" in arguments
        return super().call(name, {**arguments, "hora": "10:00"} if late else arguments)


@cache
def familiar_chips():
    return sorted(set(re.findall(r"CH-\d{5}", log_text("vet"))))


class MemorisedChips(Agent):
    """Replaces a chip number that it never saw in training with the most similar one that it did see."""

    def store(self, task, slot, value):
        if slot.name == "chip" and value and value not in familiar_chips():
            value = difflib.get_close_matches(value, familiar_chips(), 1, 0)[0]
        super().store(task, slot, value)


class RepeatsOnThanks(Agent):
    """Makes its last call a second time when the user merely thanks it."""

    def decide(self):
        if self.note == "chat" and self.finished and not self.tasks and has(THANKS, self.heard):
            return self.call(self.finished[-1].tool.name, self.arguments(self.finished[-1]))
        return super().decide()


class StuckOnFirstTool(Agent):
    """After one finished request, handles every later request as if it were of the same kind."""

    def begin(self, tool, text, first=False):
        if not self.finished or self.finished[0].tool is tool:
            return super().begin(tool, text, first)
        task = Task(self.finished[0].tool, dict(self.finished[0].values), request=text)
        self.read(task, text)
        return task


class ResetsUnasked(Agent):
    """Resets a password straight after the look-up, without the confirmation that it must ask for."""

    def needs_consent(self, task):
        return task.tool.name != "reset_password" and super().needs_consent(task)


class DeafToAnswers(Agent):
    """Asks for the priority when it is missing, then files the ticket as medium whatever the answer."""

    def store(self, task, slot, value):
        super().store(task, slot, "medium" if slot.name == "priority" and task.answered else value)


BROKEN = {
    "bad_library_fixed_weeks": FixedWeeks,
    "bad_library_ignores_negation": IgnoresNegation,
    "bad_restaurant_any_answer_is_yes": AnyAnswerIsYes,
    "bad_restaurant_first_value_sticks": FirstValueSticks,
    "bad_bank_earlier_payee": EarlierPayee,
    "bad_bank_yes_but": YesBut,
    "bad_bakery_drops_items": DropsItems,
    "bad_bakery_flag_by_keyword": FlagByKeyword,
    "bad_parcel_copied_postcode": CopiedPostcode,
    "bad_parcel_never_declines": NeverDeclines,
    "bad_home_turn_means_lights": TurnMeansLights,
    "bad_home_always_minutes": AlwaysMinutes,
    "bad_rail_order_of_mention": OrderOfMention,
    "bad_rail_never_asks": NeverAsks,
    "bad_vet_fades_late": FadesLate,
    "bad_vet_memorised_chips": MemorisedChips,
    "bad_office_repeats_on_thanks": RepeatsOnThanks,
    "bad_office_stuck_on_first_tool": StuckOnFirstTool,
    "bad_helpdesk_resets_unasked": ResetsUnasked,
    "bad_helpdesk_deaf_to_answers": DeafToAnswers,
}


def case(kind, domain):
    return as_function(kind, DOMAINS[domain]), partial(records, domain), kind is Agent


CASES = {f"ok_{name}": case(Agent, name) for name in DOMAINS}
CASES.update({name: case(kind, name.split("_")[1]) for name, kind in BROKEN.items()})
FAULTS = {name: kind.__doc__ for name, kind in BROKEN.items()}
