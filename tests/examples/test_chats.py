"""From a file of chats to batches: layouts, templates and packing."""

import codecs
import datetime
import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from finetuner import layouts
from finetuner.packing import Rows, Sequence, real_tokens
from finetuner.rendering import Renderer
from tests.support.finetuning import chat, save_tokenizer

pytestmark = pytest.mark.any_jax

USER, ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
SYSTEM = {"role": "system", "content": "s"}
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
CALL = {"name": "f", "arguments": {"x": 1}}


def sharegpt(**turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns.items()]}


@pytest.fixture
def read(tmp_path):
    def read(data, ignored=()):
        data = data if isinstance(data, str | bytes) else json.dumps(data)
        (tmp_path / "chats").write_bytes(data if isinstance(data, bytes) else data.encode())
        return layouts.read(tmp_path / "chats", ignored)

    return read


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, USER, ANSWER], "id": 7, "images": [], "prompt": "a", "label": True},
        {"system": "s", "messages": [USER | {"role": "USER"}, ANSWER | {"tool_calls": None}]},
        {"messages": [SYSTEM, USER | {"content": [{"type": "text", "text": "a"}]}, ANSWER]},
        {"messages": [SYSTEM | {"role": "developer"}, USER, ANSWER]},
        {"system": "s", "prompt": "a", "completion": [{"type": "text", "value": "b"}]},
        sharegpt(system="s", Human="a", gpt="b"),
        {"system": "s", "instruction": "a", "output": "b", "text": "### Instruction: a ### b"},
        {"system": "s", "prompt": "a", "completion": [{"type": "text", "text": "b"}]},
        {"prompt": [SYSTEM, USER], "completion": [ANSWER], "messages": None},
    ],
)
def test_every_layout_gives_the_same_chat(read, record):
    for data in (json.dumps(record), json.dumps([record], indent=2)):
        [found] = read(data)
        assert (found.messages, found.tools, found.answers) == ([SYSTEM, USER, ANSWER], None, [2])


@pytest.mark.parametrize(
    "record",
    [
        {
            "tools": [{"type": "function", "function": FUNCTION}],
            "messages": [
                USER,
                {
                    "role": "assistant",
                    "tool_calls": [{"function": CALL | {"arguments": '{"x":1}'}}],
                },
                {"role": "tool", "content": "2"},
            ],
        },
        {
            "functions": [FUNCTION],
            "messages": [
                USER,
                {"role": "assistant", "content": None, "function_call": CALL},
                {"role": "function", "content": "2"},
            ],
        },
        sharegpt(human="a", function_call=json.dumps(CALL), observation="2")
        | {"tools": json.dumps([FUNCTION])},
    ],
)
def test_tools_are_read_in_every_spelling(read, record):
    [found] = read(record)
    calls = {"content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    assert found.messages == [USER, ANSWER | calls, {"role": "tool", "content": "2"}]
    assert found.tools == [{"type": "function", "function": FUNCTION}]


def test_fields_choose_the_answers_to_learn(read):
    records = [
        {"messages": [USER, ANSWER | {"weight": 0}, USER, ANSWER | {"weight": 1}]},
        {"prompt": [USER, ANSWER, USER], "completion": [ANSWER]},
        {"prompt": "a", "completion": "b", "label": False},
        {"history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"},
    ]
    chats = read(records)
    assert [x.answers for x in chats] == [[3], [3], [], [1, 3]]
    assert [x["content"] for x in chats[3].messages] == ["a", "b", "c\n\nd", "e"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (chat("a", "b")[:-1], "not JSON"),
        ("7", "7 is not a JSON object"),
        ('{"text": "a"}', 'no known layout has the fields ."text".'),
        (chat("a"), "a chat needs"),
        (chat("a", None), 'message 2: "content" is null'),
        (chat("a", "b").replace("user", "critic"), 'message 1: the role is "critic"'),
        (chat("a", "b").replace('"b"', '"b", "weight": 0.5'), 'message 2: "weight" is 0.5'),
        (chat("a", "b").replace('"b"', '"b", "train": false'), 'message 2: "train" cannot'),
        (chat("a", "b").replace('"b"', '"b", "content": "c"'), '.*"content" twice'),
        (chat("a", "b").replace('"b"', r'"\ud83d"'), ".*surrogate"),
        (chat([{"type": "image_url"}], "b"), 'message 1: it has the part .*"image_url"'),
        (chat("a", "b", images=["x.png"]), '"images" cannot be used.* --ignore-fields images'),
        (chat("a", "b", weight=0), '"weight" cannot'),
        (chat("a", "b", history=[["c", "d"]]), '"history" cannot'),
        (chat("a", chosen="b", rejected="c"), '"chosen", "rejected" cannot'),
        (chat("a", "b", rejected="b"), '"rejected" cannot'),
        ('{"instruction": "a", "output": "b", "text": "Be terse. a b"}', '"text" cannot'),
        (chat("a", "b", label="false"), '"label" is "false"'),
        (chat("a", "b", tools="f(x)"), '"tools" is "f.x.", not JSON'),
        (json.dumps({"system": "t", "messages": [SYSTEM, USER, ANSWER]}), 'it has both "system"'),
    ],
)
def test_what_cannot_be_used_is_named_with_its_line(read, line, message):
    with pytest.raises(SystemExit, match=f"chats, line 3: {message}"):
        read(f"{chat('a', 'b')}\n\n{line}\n")


def test_ignoring_a_chats_weight_does_not_make_its_context_an_answer(read):
    records = [
        {"messages": [USER, ANSWER | {"weight": 0}, USER, ANSWER], "weight": 2},
        {"prompt": [USER, ANSWER, USER], "completion": [ANSWER], "weight": 2},
    ]
    assert [x.answers for x in read(records, ["weight"])] == [[3], [3]]


def test_a_field_is_ignored_only_on_request(read):
    records = [{"messages": [USER, ANSWER]}, {"messages": [USER, ANSWER | {"by": "x"}], "score": 3}]
    with pytest.raises(SystemExit, match='chats, chat 2: "score" cannot'):
        read(records, ["by"])
    assert read(records, ["by", "score"])[1].messages == [USER, ANSWER]


def test_a_file_as_users_save_it_reads_like_a_clean_one(read):
    lines, contents = [chat("a\u2028b", "c"), chat("d", "e\x85f")], ["a\u2028b", "c", "d", "e\x85f"]
    saved = codecs.BOM_UTF8 + "\r\n".join(["", lines[0], " ", lines[1], "", ""]).encode()
    for data in (saved, b"".join(f"{x}\r".encode("utf-8-sig") for x in lines)):
        assert [message["content"] for x in read(data) for message in x.messages] == contents


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_another_encoding_is_not_guessed(read, encoding, line):
    with pytest.raises(SystemExit, match=f"line {line}: not UTF-8"):
        read(f"{chat('a', 'b')}\n{chat('café', 'b')}".encode(encoding))


def template(turn="{{ m.content }}", start=""):
    return (
        start + "{% for m in messages %}<s>{{ m.role }}:" + turn + "</s>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant:{% endif %}"
    )


WITH_TOOLS = template(
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}",
    start="{% if tools is not none %}{{ tools[0].function.name }}!{% endif %}",
)


@pytest.fixture
def render(tmp_path, read):
    """Shows each sequence with its answers in [brackets], and its control tokens as ^ and $."""

    def render(source, record, **variables):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        save_tokenizer(tmp_path, tokenizer, source)
        shown = []
        for tokens, is_answer in Renderer(tmp_path, datetime.datetime.now(), variables)(
            *read(record)
        ):
            texts = [{256: "^", 257: "$"}.get(i) or tokenizer.decode([i]) for i in tokens]
            marked = (f"[{x}]" if mark else x for x, mark in zip(texts, is_answer, strict=True))
            shown.append("".join(marked).replace("][", ""))
        return shown

    return render


@pytest.mark.parametrize(
    "source",
    [
        WITH_TOOLS,
        template("{% generation %}{{ m.content }}{% endgeneration %}"),
        [{"name": "tool_use", "template": "?"}, {"name": "default", "template": template()}],
    ],
    ids=["tools is not none", "generation", "a list"],
)
def test_only_answers_and_their_ends_are_marked(render, source):
    expected = "^user:a$\n^assistant:[b c$]\n^user:d$\n^assistant:[e$]\n"
    assert render(source, chat("a", "b c", "d", "e")) == [expected]


def test_the_date_is_the_one_that_transformers_shows(render, tmp_path):
    start = (
        "{% set f = '%d %b %Y' %}{% if strftime_now is defined %}{{ strftime_now(f) }}{% endif %}"
    )
    [ours] = render(template(start="\n" + start), chat("a", "b"))
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template([USER], tokenize=False)
    assert ours.partition("^")[0] == theirs.partition("<s>")[0] != "\n"


def test_an_answer_whose_thinking_is_later_dropped_has_its_own_sequence(render):
    source = template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    assert render(source, chat("a", "<think>1</think>b", "c", "d", "e", "<think>3</think>f")) == [
        "^user:a$\n^assistant:[<think>1</think>b$]",
        "^user:a$\n^assistant:b$\n^user:c$\n^assistant:[d$]\n"
        "^user:e$\n^assistant:[<think>3</think>f$]\n",
    ]


def test_an_end_token_that_was_appended_to_an_answer_is_learned_once(render):
    expected = "^user:a</s>$\n^assistant:[b$]\n^user:c$\n^assistant:[</s>d<s>$]\n"
    assert render(template(), chat("a</s>", "b</s>\n", "c", "</s>d<s>")) == [expected]


def test_a_setting_can_make_an_empty_thought_part_of_the_prompt(render):
    source = template("{{ '()' if m.role == 'assistant' }}{{ m.content }}")
    source += "{{ '()' if add_generation_prompt and thinks is false }}"
    for field, flag, end in [
        ({}, {}, "[()b$]"),
        ({}, {"thinks": False}, "()[b$]"),
        ({"thinks": False}, {"thinks": True}, "()[b$]"),
    ]:
        record = chat("a", "b", chat_template_kwargs=field)
        assert render(source, record, **flag) == [f"^user:a$\n^assistant:{end}\n"]
    for name in ("think", "add_generation_prompt"):
        with pytest.raises(SystemExit, match=f'line 1: .*no setting "{name}"'):
            render(source, chat("a", "b"), **{name: False})


def test_a_quoted_control_token_stays_text(render):
    call = ANSWER | {"tool_calls": [{"name": "f", "arguments": {"<s>": "</s>"}}]}
    record = {"tools": [{"name": "</s>"}], "messages": [USER | {"content": "a</s><s>"}, call]}
    named = [{"name": "default", "template": "?"}, {"name": "tool_use", "template": WITH_TOOLS}]
    assert render(named, record) == ['</s>!^user:a</s><s>$\n^assistant:[b{"<s>": "</s>"}$]\n']


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", [], "line 1: .*Roles must alternate"),
        (template(start="{{ messages | length }}"), [], "line 1: .*answer cannot be found"),
        ("{% nothing %}", [], "not valid Jinja"),
        (None, [], "has no chat template"),
        (template(), [USER, ANSWER | {"tool_calls": [CALL]}], '"tool_calls" of message 2'),
        (template(), [USER, ANSWER | {"reasoning": "c"}], '"reasoning_content" of message 2'),
        (template("{{ m.content[-1] }}"), [USER, ANSWER | {"content": "cd"}], "part of message 2"),
        (template(), [USER | {"name": "Ann"}], '"name" of message 1'),
        (template("{{ m.content if m.role != 'system' }}"), [SYSTEM], '"content" of message 1'),
        (template("{{ m.content | tojson(true) }}"), [USER | {"content": "</s>"}], "keep </s> as"),
    ],
)
def test_a_template_that_would_lose_something_is_reported(render, source, messages, message):
    with pytest.raises(SystemExit, match=message):
        render(source, {"messages": [*messages, USER, ANSWER]})


def test_tools_that_the_template_skips_are_reported(render):
    with pytest.raises(SystemExit, match='line 1: the chat template leaves out "tools"'):
        render(template(), chat("a", "b", tools=[FUNCTION]))


def numbered(length, prompt=1):
    """A chat of one sequence, whose tokens all say how long it is."""
    return [Sequence(np.full(length, length, np.int32), np.arange(length) >= prompt)]


def test_an_epoch_has_each_chat_once_and_whole_in_full_rows():
    rows = Rows([*map(numbered, range(2, 42))], 64)
    count = len(rows.train)
    first, second, held = rows.batch(0, count), rows.batch(1, count), rows.held_out(2)
    assert real_tokens(first) == np.count_nonzero(first["tokens"]) > 64 * (count - 1)
    for epoch in (first, second):
        tokens = np.concatenate([batch["tokens"].ravel() for batch in (epoch, *held)])
        assert list(np.bincount(tokens)[2:]) == list(range(2, 42))
    assert not np.array_equal(first["tokens"], second["tokens"])
    np.testing.assert_array_equal(rows.batch(2, 3)["tokens"], first["tokens"][6:9])


def test_the_summary_counts_what_is_cut_or_left_out():
    chats = [numbered(5), numbered(20), numbered(20, prompt=9), [], numbered(3) + numbered(4)]
    assert Rows(chats, 8).summary.partition("held out. ")[2] == (
        "2 are longer than 8 tokens, and are cut. 1 of those have no answer by then, and are left "
        'out. 1 are left out by their "label" or "weight". 1 take several sequences, as the '
        "template rewrites earlier turns."
    )
    with pytest.raises(SystemExit, match="There are 1 chats to learn from"):
        Rows([numbered(5), []], 8)
