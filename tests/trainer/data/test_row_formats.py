import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_trainer.data.types import Conversation, Document, RowError, RowFormatError
from tests.support.labelling import example_of

USER, ANSWER, SYSTEM = (
    {"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "A"), ("system", "S")]
)


def parsed(row, *arguments, **changes):
    return example_of(json.dumps(row), *arguments, **changes)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ANSWER]},
        [USER, ANSWER],
        {"messages": json.dumps([USER, ANSWER])},
        {"prompt": "Q", "prompt_id": 7, "messages": [USER, ANSWER, USER]},
        {
            "messages": [
                {"role": "User", "content": [{"type": "text", "text": "Q"}]},
                ANSWER | {"tool_calls": None, "weight": 1},
            ]
        },
        {
            "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
            "tools": "[]",
            "system": "",
        },
        {"instruction": "Q", "input": "", "output": "A", "text": "Q A", "history": []},
        {"prompt": "Q", "completion": "A"},
        {" Question ": "Q", "ANSWER": "A", "id": 1},
        {"input": "Q", "output": "A"},
        {"query": "Q", "response": "A"},
        {"prompt": [USER], "completion": [ANSWER]},
    ],
    ids=json.dumps,
)
def test_every_usual_format_gives_the_same_conversation(row):
    assert parsed(row) == Conversation([USER, ANSWER], [1])


def test_alpaca_with_a_system_prompt_an_input_and_a_history():
    row = {"instruction": "Do", "input": "this", "output": "A", "system": "S", "history": [["Q", "A"]]}
    assert parsed(row) == Conversation(
        [SYSTEM, USER, ANSWER, {"role": "user", "content": "Do\n\nthis"}, ANSWER], [2, 4]
    )


def test_only_the_completion_of_a_conversational_pair_is_learnt():
    assert parsed({"prompt": [USER, ANSWER, USER], "completion": [ANSWER]}).trained == [3]


def test_sharegpt_and_openai_calls_come_to_the_same():
    function, call = {"name": "f", "parameters": {}}, {"name": "f", "arguments": {"x": 1.5}}
    sharegpt = [
        {"from": "human", "value": "Q"},
        {"from": "function_call", "value": json.dumps(call)},
        {"from": "observation", "value": "R"},
        {"from": "gpt", "value": "A"},
    ]
    openai = [
        USER,
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"type": "function", "function": call | {"arguments": '{"x": 1.5}'}}],
        },
        {"role": "tool", "content": "R"},
        ANSWER,
    ]
    one = parsed({"conversations": sharegpt, "tools": json.dumps([function])})
    assert one == parsed({"messages": openai, "tools": [{"type": "function", "function": function}]})
    assert (one.messages[1]["tool_calls"][0]["function"], one.trained) == (call, [1, 3])
    assert parsed({"messages": openai[:2]}).trained == [1]


def test_the_jobs_system_prompt_goes_to_rows_with_none():
    settings = {"data": {"systemPrompt": "S"}}
    assert parsed({"prompt": "Q", "completion": "A"}, **settings).messages == [SYSTEM, USER, ANSWER]
    own = [SYSTEM | {"content": "own"}, USER, ANSWER]
    assert parsed({"messages": own}, **settings).messages == own


@pytest.mark.parametrize("typed", ["1.50", "1e3", "42", "true", "12345678901234567890", '{"a": "é"}', '["x"]'])
def test_a_json_value_is_the_text_that_was_typed(typed):
    assert example_of(f'{{"prompt": "Q", "completion": {typed}}}').messages[1]["content"] == typed


def test_plain_text_is_found_alone_or_when_pre_training():
    assert (
        parsed({"text": "T", "url": "x"})
        == parsed({"text": "T", "category": "c"}, objective={"type": "pretrain"})
        == Document("T")
    )
    with pytest.raises(RowFormatError, match="pretrain"):
        parsed({"messages": [USER, ANSWER]}, objective={"type": "pretrain"})


@pytest.mark.parametrize(
    "row",
    [
        {"text": "Q", "category": "A"},
        {"question": "Q", "answer": "A", "solution": "B"},
        {"question": "Q", "context": "C", "answer": "A"},
        {"no": "Q", "a, b: {c}": "A"},
    ],
    ids=json.dumps,
)
def test_an_unclear_row_lists_its_columns_and_a_line_that_settles_it(row):
    with pytest.raises(RowFormatError) as caught:
        parsed(row)
    assert all(repr(name) in str(caught.value) for name in row)
    columns = yaml.safe_load(str(caught.value).splitlines()[-1])["columns"]
    assert parsed(row, columns).messages[1] == ANSWER


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"prompt": "Q", "completion": ', "not valid JSON"),
        ("{'prompt': 'Q'}", "double quotes"),
        ('{"prompt": "Q", "completion": NaN}', "nothing under 'completion'"),
        ('{"prompt": " ", "completion": "A"}', "nothing under 'prompt'"),
        ('{"prompt": "Q", "completion": "A", "completion": "B"}', "'completion' twice"),
        ('{"messages": [{"role": "user", "content": "Q"}]}', "no assistant turn"),
        ('{"messages": [{"role": "narrator", "content": "Q"}]}', "message 1 has the role 'narrator'"),
        ('{"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}', "'input_audio'"),
        ('{"messages": [{"role": "assistant", "content": "A", "weight": 0.5}]}', "weight 0.5"),
        ('{"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "{"}}]}', "arguments"),
        ('{"prompt": "Q", "completion": ' + "[" * 70 + "]" * 70 + "}", "nested"),
        ("[" * 100_000, "nested"),
        ("3", "not an object"),
    ],
    ids=lambda value: value[:50],
)
def test_a_bad_row_says_why(text, words):
    with pytest.raises(RowError, match=words):
        example_of(text)


KEYS = "messages role content from value prompt completion text tools tool_calls function name arguments"
KEYS += " weight type history system"
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["user", "assistant", "tool", "text", "{}", "[1]", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
)


@given(values, st.sampled_from(KEYS.split()), st.integers(0, 2))
def test_no_value_anywhere_gives_anything_but_an_example_or_a_row_error(value, key, place):
    rows = [{"prompt": "Q", "completion": "A", key: value}, {"messages": [USER, ANSWER | {key: value}]}, {key: value}]
    try:
        example = parsed(rows[place])
    except RowError:
        return
    assert isinstance(example, Document) or all(isinstance(message["content"], str) for message in example.messages)
