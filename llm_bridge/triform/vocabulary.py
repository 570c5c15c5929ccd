"""The pools that every concept draws from, so that no word or number gives a concept away."""

import random
from dataclasses import dataclass

NUMBERS = range(2, 61)


@dataclass(frozen=True)
class Noun:
    en: str
    en_plural: str
    zh: str
    fr: str  # begins with a consonant and takes -s, so articles never elide
    feminine: bool


@dataclass(frozen=True)
class Adjective:
    en: str
    symbol: str
    zh: str
    fr_masculine: str
    fr_feminine: str
    en_comparative: str = ""

    def fr(self, noun: Noun, *, plural: bool = False) -> str:
        word = self.fr_feminine if noun.feminine else self.fr_masculine
        invariable = word.endswith("s") or word in ("orange", "marron")
        return f"{word}s" if plural and not invariable else word


NOUNS = (
    Noun("box", "boxes", "盒子", "boîte", feminine=True),
    Noun("bag", "bags", "袋子", "sac", feminine=False),
    Noun("basket", "baskets", "篮子", "panier", feminine=False),
    Noun("suitcase", "suitcases", "手提箱", "valise", feminine=True),
    Noun("crate", "crates", "木箱", "caisse", feminine=True),
    Noun("pot", "pots", "罐子", "pot", feminine=False),
    Noun("bottle", "bottles", "瓶子", "bouteille", feminine=True),
    Noun("vase", "vases", "花瓶", "vase", feminine=False),
)
COLOURS = (
    Adjective("red", "r", "红色", "rouge", "rouge"),
    Adjective("blue", "b", "蓝色", "bleu", "bleue"),
    Adjective("green", "g", "绿色", "vert", "verte"),
    Adjective("yellow", "y", "黄色", "jaune", "jaune"),
    Adjective("black", "k", "黑色", "noir", "noire"),
    Adjective("white", "w", "白色", "blanc", "blanche"),
    Adjective("pink", "p", "粉色", "rose", "rose"),
    Adjective("purple", "u", "紫色", "violet", "violette"),
    Adjective("orange", "o", "橙色", "orange", "orange"),
    Adjective("grey", "a", "灰色", "gris", "grise"),
    Adjective("brown", "c", "棕色", "marron", "marron"),
    Adjective("silver", "s", "银色", "argenté", "argentée"),
)
# No two are opposites, so any of them can hold together.
STATES = (
    Adjective("wet", "W", "湿", "humide", "humide", "wetter"),
    Adjective("hot", "H", "热", "chaud", "chaude", "hotter"),
    Adjective("dirty", "D", "脏", "sale", "sale", "dirtier"),
    Adjective("shiny", "S", "亮", "brillant", "brillante", "shinier"),
    Adjective("sticky", "K", "黏", "collant", "collante", "stickier"),
    Adjective("smooth", "M", "光滑", "lisse", "lisse", "smoother"),
)


@dataclass(frozen=True)
class Thing:
    """A coloured container, with its name in each form."""

    colour: Adjective
    noun: Noun

    @property
    def label(self) -> str:
        return f"{self.colour.en} {self.noun.en}"

    @property
    def en(self) -> str:
        return f"the {self.label}"

    @property
    def zh(self) -> str:
        return self.colour.zh + self.noun.zh

    @property
    def fr(self) -> str:
        return f"{'la' if self.noun.feminine else 'le'} {self.noun.fr} {self.colour.fr(self.noun)}"

    @property
    def fr_of(self) -> str:
        return f"de {self.fr}" if self.noun.feminine else f"du {self.fr.removeprefix('le ')}"

    @property
    def code(self) -> str:
        return self.colour.en

    @property
    def math(self) -> str:
        return self.colour.symbol


@dataclass(frozen=True)
class Fact:
    """The proposition that a thing is in a state."""

    thing: Thing
    state: Adjective

    def en(self, holds: bool = True) -> str:
        return f"{self.thing.en} is {'' if holds else 'not '}{self.state.en}"

    def zh(self, holds: bool = True) -> str:
        return f"{self.thing.zh}{'' if holds else '不'}是{self.state.zh}的"

    def fr(self, holds: bool = True) -> str:
        verb = "est" if holds else "n'est pas"
        return f"{self.thing.fr} {verb} {self.fr_state}"

    @property
    def fr_state(self) -> str:
        return self.state.fr(self.thing.noun)

    @property
    def label(self) -> str:
        return f"{self.thing.label} {self.state.en}"

    @property
    def code(self) -> str:
        return f"{self.thing.code}_{self.state.en}"

    @property
    def math(self) -> str:
        return f"{self.state.symbol}({self.thing.math})"


def draw_things(rng: random.Random, count: int) -> list[Thing]:
    noun = rng.choice(NOUNS)
    return [Thing(colour, noun) for colour in rng.sample(COLOURS, count)]


def draw_facts(rng: random.Random, count: int) -> list[Fact]:
    return list(map(Fact, draw_things(rng, count), rng.sample(STATES, count)))
