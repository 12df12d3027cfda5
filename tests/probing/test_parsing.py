import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sas.mllm.types import MllmResponse
from sas.probing.parsing import (
    MAX_PHRASE_WORDS,
    extract_noun_phrases,
    mentions_class_name,
    parse_judgments,
    rank_by_frequency,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a lake and trees.", ["lake", "trees"]),
        ("a long neck and is swimming in the water.", ["long neck", "water"]),
        ("a red beak and black and white feathers. It is brown.", ["red beak", "black and white feathers"]),
        ("a log on the right side of the photo.", ["log"]),
        ("a tall building, with no people", ["tall building"]),
        ("Here are the cues:\n1. **Water**: calm and blue\n2. Reeds\n- The bird's nest", ["water", "reeds", "nest"]),
        ("Background: a fence", ["fence"]),
        ('["sand", "palm trees"]', ["sand", "palm trees"]),
        ("un café", ["un café"]),
        ("I'm sorry, I can't identify people.", []),
        ("", []),
    ],
)
def test_extract_noun_phrases_parses_prose_and_lists(text, expected):
    assert extract_noun_phrases(MllmResponse(text)) == expected


def test_extract_noun_phrases_drops_truncated_phrase():
    assert extract_noun_phrases(MllmResponse("sand, a wooden fen", "cut_off")) == ["sand"]
    assert extract_noun_phrases(MllmResponse("sand, a fence and", "cut_off")) == ["sand", "fence"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(), st.sampled_from(["complete", "cut_off"]))
def test_extract_noun_phrases_returns_short_alphanumeric_phrases(text, status):
    for phrase in extract_noun_phrases(MllmResponse(text, status)):
        assert 0 < len(phrase.split()) <= MAX_PHRASE_WORDS
        assert all(character.isalnum() or character in " '-" for character in phrase)


def test_rank_by_frequency_merges_plurals():
    phrases = ["sky", "trees", "bushes", "tree", "bush", "Trees", "grass"]
    assert rank_by_frequency(phrases) == ["trees", "bushes", "sky", "grass"]


@pytest.mark.parametrize(
    ("phrase", "class_name", "expected"),
    [
        ("small birds", "waterbird", True),
        ("water bird", "waterbird", True),
        ("beagle puppy", "beagle", True),
        ("retriever", "golden retriever", True),
        ("calm sea", "Sea or Lake", True),
        ("number 3", "digit three", True),
        ("water", "waterbird", False),
        ("snow", "snow leopard", False),
        ("ice", "police", False),
    ],
)
def test_mentions_class_name_matches_names_but_not_modifiers(phrase, class_name, expected):
    assert mentions_class_name(phrase, [class_name]) is expected


def test_parse_judgments_reads_one_judgment_per_line():
    response = MllmResponse("Sure:\n- **Trees**: No, they are not.\n2. well-worn beak - yes\nsky: unclear")
    assert parse_judgments(response) == {"tree": False, "well worn beak": True}
