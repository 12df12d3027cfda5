"""Parsing of MLLM responses into short noun phrases. The word lists are domain-independent."""

import re
from collections import Counter
from collections.abc import Iterable

from sas.mllm.reasoning import strip_reasoning
from sas.mllm.types import MllmResponse

MAX_PHRASE_WORDS = 4
MAX_PHRASE_CHARACTERS = 40


def _parse_word_list(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A noun phrase ends at any of these words.
_STOP_WORDS = _parse_word_list("""
    a an the this that these those its it it's their his her my our your some several many few each every any other
    another both all i we you he she they them there here which who whose what where when while as so than then also
    and or but nor yet because if of in on at by to for from with without into onto over under above below behind
    beside besides between among near next around along across against through towards toward up down out off inside
    outside atop beneath underneath during like such including is are was were be been being has have had do does can
    could may might will would appears appear seems seem looks see sees seen shows show showing shown contains
    includes include features suggests suggesting indicates indicating standing sitting lying laying flying swimming
    walking running resting looking holding wearing floating playing sleeping eating facing hanging growing hugging
    stands sits lies flies swims perched located placed situated surrounded covered filled taken made called
    very quite slightly mostly likely possibly probably clearly visible one two three four five six
""")
# A phrase whose head (last word) is one of these names nothing that an image could show in isolation.
_GENERIC_HEAD_WORDS = _parse_word_list("""
    photo photograph picture image background foreground scene setting view side left right top bottom front back
    middle center centre corner distance area part object thing item cue detail number kind type lot group pair
    presence feature characteristic mixture name total itself variety appearance
    color colour size shape nothing none something anything yes sure okay
    large small big little long short tall wide thin round rounded pointed distinctive unique striking beautiful
    blurry blurred dark light bright medium-sized
""")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS_BY_WORD = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}
_COLORS = "black|white|grey|gray|brown|red|orange|yellow|green|blue|purple|pink"
_REFUSAL_PATTERN = re.compile(
    r"\W*(i['\u2019]?m sorry|i am sorry|sorry\b|i apologi[sz]e|i (can ?not|can['\u2019]t)|i.{1,4} unable)", re.I
)
_NEGATION_PATTERN = re.compile(r"\b(no|not|without)\b[^,;.]*")
_TOKEN_PATTERN = re.compile(rf"(?:{_COLORS}) and (?:{_COLORS})\b|[^\W_]+(?:['-][^\W_]+)*|[^\w\s]")
_BULLET_PATTERN = re.compile(r"^\s*(?:[-*+\u2022#>]+|\d+[.)])\s*")
_JUDGMENT_PATTERN = re.compile(r"(.+?)\s*[:\u2013\u2014-]\s*(yes|no)\b", re.I)
_PLURAL_SUFFIXES = {"ies": "y", "ves": "f", "sses": "ss", "ches": "ch", "shes": "sh", "xes": "x"}


def is_usable(response: MllmResponse) -> bool:
    """Return whether `response` has an answer and is not a refusal."""
    answer = strip_reasoning(response.text)  # responses that the first release cached may contain reasoning
    return bool(answer) and response.status != "refused" and not _REFUSAL_PATTERN.match(answer)


def split_response_lines(response: MllmResponse) -> list[str]:
    """Return the lines of `response` without reasoning, bullets, emphasis markers and list introductions."""
    if not is_usable(response):
        return []
    lines = (
        _BULLET_PATTERN.sub("", line).replace("*", "").strip() for line in strip_reasoning(response.text).splitlines()
    )
    return [line for line in lines if line and not line.endswith(":")]


def extract_noun_phrases(response: MllmResponse) -> list[str]:
    """Return the noun phrases of `response`. A line such as "Water: calm and blue" contributes its heading only."""
    text = ". ".join(_select_heading_or_body(line) for line in split_response_lines(response))
    chunks = _split_into_chunks(text)
    if response.status == "cut_off":  # the last chunk may be an incomplete phrase
        chunks = chunks[:-1]
    return [" ".join(chunk) for chunk in chunks if _is_attribute(chunk)]


def parse_judgments(response: MllmResponse) -> dict[str, bool]:
    """Parse lines such as "water: no". Return whether each cue is a part of the class, by normalized phrase."""
    judgments = {}
    for line in split_response_lines(response):
        if match := _JUDGMENT_PATTERN.match(line):
            for phrase in extract_noun_phrases(MllmResponse(match[1])):
                judgments[normalize_phrase(phrase)] = match[2].lower() == "yes"
    return judgments


def normalize_phrase(phrase: str) -> str:
    """Return a key that is equal for phrases that differ only in case, hyphens, plurals or numeral spelling."""
    words = re.findall(r"[^\W_]+", phrase.lower())
    return " ".join(_DIGITS_BY_WORD.get(word) or _strip_plural_suffix(word) for word in words)


def rank_by_frequency(phrases: Iterable[str]) -> list[str]:
    """Return the distinct phrases by descending frequency, each in its first spelling."""
    phrases = list(phrases)
    first_spellings = {normalize_phrase(phrase): phrase for phrase in reversed(phrases)}
    return [first_spellings[key] for key, _ in Counter(map(normalize_phrase, phrases)).most_common()]


def mentions_class_name(phrase: str, class_names: Iterable[str]) -> bool:
    """Return whether `phrase` contains a class name or shares its head: "bird" matches "blackbird", "black" does not.

    A class name such as "Sea or Lake" matches through any of its alternatives.
    """
    normalized_phrase = normalize_phrase(phrase)
    alternatives = (part for name in class_names for part in re.split(r"\bor\b|[,/()]", name))
    return any(_matches_name(normalized_phrase, name) for name in map(normalize_phrase, alternatives) if name)


def _matches_name(phrase: str, name: str) -> bool:
    """Compare a normalized phrase with one normalized class name."""
    contains_name = f" {name} " in f" {phrase} " or name.replace(" ", "") == phrase.replace(" ", "")
    phrase_head = phrase.rpartition(" ")[2]
    name_head = name.rpartition(" ")[2]
    # Both parts of a compound must be long enough to be words, so that "ice" does not match "police".
    modifier_length = len(name_head) - len(phrase_head)
    is_compound = (
        name_head.endswith(phrase_head) and min(len(phrase_head), modifier_length) >= 3 and len(name_head) >= 7
    )
    return contains_name or phrase_head == name_head or is_compound


def _select_heading_or_body(line: str) -> str:
    """Return the heading of "heading: body" if it names an attribute, else the body. Other lines are unchanged."""
    heading, colon, body = line.partition(":")
    if not colon:
        return line
    is_short = len(heading.split()) <= MAX_PHRASE_WORDS
    return heading if is_short and any(map(_is_attribute, _split_into_chunks(heading))) else body


def _split_into_chunks(text: str) -> list[list[str]]:
    """Remove negated clauses, and split the tokens of `text` at stop words, possessives and punctuation."""
    chunks: list[list[str]] = [[]]
    for token in _TOKEN_PATTERN.findall(_NEGATION_PATTERN.sub(",", text.lower().replace("\u2019", "'"))):
        if token in _STOP_WORDS or token.endswith("'s") or not token[0].isalnum():
            chunks.append([])
        else:
            chunks[-1].append(token)
    return chunks


def _is_attribute(tokens: list[str]) -> bool:
    text = " ".join(tokens)
    return bool(re.fullmatch(rf"({_COLORS}) colou?r", text)) or (
        len(text.split()) <= MAX_PHRASE_WORDS
        and 2 < len(text) <= MAX_PHRASE_CHARACTERS
        and any(character.isalpha() for character in text)
        and not {tokens[-1], _strip_plural_suffix(tokens[-1])} & _GENERIC_HEAD_WORDS
        and not re.fullmatch(rf"({_COLORS})( and ({_COLORS}))?", tokens[-1])
        and not re.fullmatch(r".{3,}[^eb]ed", tokens[-1])  # a participle, unlike "seaweed" and "riverbed"
    )


def _strip_plural_suffix(word: str) -> str:
    """Return a stem that the singular and the plural of `word` share. The stem need not be a word."""
    for suffix, replacement in _PLURAL_SUFFIXES.items():
        if word.endswith(suffix) and len(word) > len(suffix) + 1:
            return word.removesuffix(suffix) + replacement
    return word[:-1] if word.endswith("s") and not word.endswith(("ss", "us")) and len(word) > 3 else word
