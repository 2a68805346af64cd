"""What is too large or too slow is refused by name, and what is just within a limit works."""

import json
import re

import pydantic
import pytest
import tokenizers

from kapitsa._chat.grammar import strict
from kapitsa._chat.prompt import sandbox
from kapitsa._chat.prompt.tokenizer import Tokenizer
from support.agent import save_agent, text_of_length, turns
from support.checkpoints import refusal_of
from support.llms import load
from support.schemas import chain, optional_properties
from support.tiny import make_tokenizer, save_model

ASK = turns(("user", "a"))


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return load(save_agent(tmp_path_factory.mktemp("agent")))


def answer(llm, schema, max_tokens=40):
    return llm.generate("a", json_schema=schema, max_tokens=max_tokens).text


@pytest.mark.parametrize("link", ["ref", "anyOf", "allOf", "items", "properties"])
def test_references_may_nest_as_deep_as_llguidance_can_follow(llm, link):
    assert answer(llm, chain(200, link), 2)
    assert "too deep" in refusal_of(answer, llm, chain(3000, link))


def test_a_chain_is_refused_through_anchors_and_cycles(llm):
    anchored = {f"d{n}": {"$anchor": f"a{n}", "$ref": f"#a{n + 1}"} for n in range(3000)}
    assert "too deep" in refusal_of(answer, llm, {"$ref": "#a0", "$defs": anchored})
    ring = chain(3000, "items")
    ring["$defs"]["d3000"] = {"$ref": "#/$defs/d0"}
    assert "too deep" in refusal_of(answer, llm, ring)


@pytest.mark.parametrize("place", ["default", "examples", "other"])
@pytest.mark.parametrize("extra", [{}, {"$defs": {"x": {"$id": "urn:x"}}}], ids=["plain", "id"])
def test_a_chain_is_refused_wherever_it_is_kept(llm, place, extra):
    links = {f"d{n}": {"$ref": f"#/{place}/d{n + 1}"} for n in range(3000)}
    schema = {"anyOf": [{"$ref": f"#/{place}/d0"}], place: links} | extra
    assert "too deep" in refusal_of(answer, llm, schema)


def test_many_references_side_by_side_are_not_deep(llm):
    properties = {f"p{n}": {"$ref": "#/$defs/a" if n % 2 else "#b"} for n in range(600)}
    definitions = {"a": {"type": "null"}, "b": {"$anchor": "b"}, "c": {"$id": "urn:c"}}
    schema = {"type": "object", "properties": properties, "$defs": definitions}
    assert answer(llm, schema, 2).startswith("{")


def test_what_pydantic_writes_for_many_models_is_within_the_limits(llm):
    class Node(pydantic.BaseModel):
        children: list["Node"]

    model = Node
    for n in range(20):
        model = pydantic.create_model(f"M{n}", inner=(list[model] | None, ...), node=(Node, None))
    assert answer(llm, model.model_json_schema(), 3).startswith("{")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"description": "a" * strict.MOST_CHARACTERS}, "larger than"),
        (optional_properties(strict.MOST_PROPERTIES + 1), "properties"),
        ({"type": "integer", "multipleOf": 10**9}, "multipleOf"),
        ({"$ref": "#"}, "schema"),
        ({"allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}]}, "multipleOf"),
        ({"required": [str(n) for n in range(20_000)]}, "required"),
        ({"patternProperties": {f"^{n}$": {} for n in range(5000)}}, "patternProperties"),
    ],
    ids=["size", "properties", "multiple", "itself", "multiples", "required", "patterns"],
)
def test_a_schema_beyond_a_limit_is_named(llm, schema, cause):
    assert cause in refusal_of(answer, llm, schema)


@pytest.mark.parametrize("low", [-(2**63), 1 - 2**63])
def test_the_lowest_64_bit_integer_cannot_be_demanded(llm, low):
    for schema in ({"const": low}, {"enum": [{"a": [low]}]}, {"type": "number", "maximum": low}):
        assert "schema cannot be used" in refusal_of(answer, llm, schema)


def test_a_schema_at_a_limit_works(llm):
    assert answer(llm, optional_properties(strict.MOST_PROPERTIES), 8).startswith("{")
    multiple = {"type": "integer", "multipleOf": strict.MOST_MULTIPLE}
    assert answer(llm, multiple, 4).lstrip("-").isdigit()


@pytest.mark.parametrize("bounds", [(-(2**63), 2**63 - 1), (0, 2**64 - 1)])
def test_the_bounds_of_64_bit_integers_work(llm, bounds):
    schema = {"type": "integer", "minimum": bounds[0], "maximum": bounds[1]}
    assert bounds[0] <= json.loads(answer(llm, schema)) <= bounds[1]


@pytest.fixture(scope="module")
def stripping(tmp_path_factory):
    """Its token <mask> swallows the white space on both sides."""
    tokenizer = make_tokenizer(size=319)
    tokenizer.add_tokens([tokenizers.AddedToken("<mask>", lstrip=True, rstrip=True)])
    return load(save_model(tmp_path_factory.mktemp("stripping"), tokenizer=tokenizer))


def test_white_space_that_a_token_swallows_does_not_count(stripping):
    assert (
        stripping.generate("a<mask>" + " " * 300_000 + "b", max_tokens=1).stats.prompt_tokens == 3
    )


@pytest.mark.parametrize("wrap", [str, lambda text: turns(("user", text))], ids=["raw", "chat"])
@pytest.mark.parametrize("unit", ["the tree ", " " * 9])
def test_little_of_a_huge_prompt_is_tokenized(stripping, monkeypatch, wrap, unit):
    sizes, ids = [], Tokenizer._ids

    def counted(self, text, *rest, **options):
        sizes.append(len(text))
        return ids(self, text, *rest, **options)

    monkeypatch.setattr(Tokenizer, "_ids", counted)
    assert "too long" in refusal_of(stripping.generate, wrap(f"a{unit * 500_000}b"))
    assert 0 < sum(sizes) < 100_000


def test_a_prompt_that_just_fits_is_not_refused_however_many_characters_it_has(llm):
    text = "<tool_call>" * 8191
    assert len(llm._runtime.prepare(text, {}).request.prompt) == 8191
    assert "8192 tokens" in refusal_of(llm.generate, text + text_of_length(1))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "finish",
        ),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "finish"),
        ("{% for a in range(99999) if range(99999) | sum < 0 %}{% endfor %}", "finish"),
        ("{% set a = 'a' * 999 %}" + "{% set a = a ~ a %}" * 40, "too large|finish"),
        ("{{ ('a' * 99999).replace('a', 'a' * 99999) }}", "too large"),
        ("{{ 'a' | center(2 * 10**9) }}", "too large"),
        ("{{ '%2000000000d' % 1 }}", "too large"),
        ("{{ [1] | slice(10**12) | select | list }}", "finish"),
        ("{{ 1 | round(-10**9) }}", "finish"),
        (
            "{% set a, b = [0], [0] %}" + "{% set a, b = [a, a], [b, b] %}" * 60 + "{{ a == b }}",
            "finish",
        ),
        pytest.param("{{ a }}" * 500_000, "finish", id="parsing"),
        ("{{ 'a' * 10**10 }}", "too large"),
        ("{{ 9 ** (9 ** 9) }}", "finish"),
    ],
)
def test_a_template_that_would_not_end_is_an_error(folder, monkeypatch, template, cause):
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 0.05)
    (folder / "chat_template.jinja").write_text(template)
    assert re.search(cause, refusal_of(lambda: load(folder).generate(ASK)))
    assert sandbox.Sandbox("{{ a }}").render({"a": 1}) == "1"


def test_a_template_may_not_write_without_end():
    with pytest.raises(sandbox.LimitError, match="output is too large"):
        sandbox.Sandbox("{% for _ in range(999) %}{{ a }}{% endfor %}").render({"a": "a" * 99_999})
