import json

import pytest
from transformers import AutoTokenizer

from lowering.errors import LoweringError
from lowering.text.chat import load_chat_template
from lowering.text.tokenizer import load_tokenizer

MESSAGES = [
    {"role": "user", "content": "Is {{ 7 * 7 }} <b>49</b> & {% endfor %} 你好?"},
    {"role": "assistant", "content": " Yes.\n"},
    {"role": "user", "content": "Why?"},
]


def test_a_published_chat_gives_the_ids_of_transformers(published_smollm):
    theirs = AutoTokenizer.from_pretrained(published_smollm)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    prompt = load_chat_template(published_smollm).render(MESSAGES)
    assert MESSAGES[0]["content"] in prompt
    assert load_tokenizer(published_smollm).encode(prompt, add_special_tokens=False) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% if m.role == 'user' %}\n{{ m.content }}\n"
        "  {% endif %}\n{% endfor %}\n",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}"
        "{{ m.role }}{% break %}{% endfor %}",
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=true) }}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ unk_token }}",
        "{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}",
        "{{ strftime_now('%Y') }}",
        [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}],
    ],
    ids=["blocks", "loops", "tojson", "generation", "roles", "variables", "date", "named"],
)
def test_templates_render_as_in_transformers(sentencepiece_folder, template):
    folder = sentencepiece_folder(chat_template=template)
    theirs = AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    assert load_chat_template(folder).render(MESSAGES) == expected


def test_the_jinja_file_outranks_the_settings_which_outrank_the_json_file(tmp_path, write_json):
    assert load_chat_template(tmp_path) is None
    write_json(tmp_path / "chat_template.json", chat_template="json")
    assert load_chat_template(tmp_path).render(MESSAGES) == "json"
    write_json(tmp_path / "tokenizer_config.json", chat_template="settings")
    assert load_chat_template(tmp_path).render(MESSAGES) == "settings"
    (tmp_path / "chat_template.jinja").write_text("jinja")
    assert load_chat_template(tmp_path).render(MESSAGES) == "jinja"


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ([{"name": "rag", "template": "a"}], "has rag but no default"),
    ],
)
def test_a_failing_template_is_refused_with_its_reason(tmp_path, write_json, template, reason):
    write_json(tmp_path / "tokenizer_config.json", chat_template=template)
    with pytest.raises(LoweringError, match=rf"tokenizer_config\.json: .*{reason}"):
        load_chat_template(tmp_path).render(MESSAGES)


TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds <two> é"}}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
PARTS = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]


def rendered_by_transformers(folder, messages=MESSAGES, **arguments):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **arguments
    )


@pytest.fixture
def template_of(tmp_path):
    def load(source):
        (tmp_path / "chat_template.jinja").write_text(source)
        return load_chat_template(tmp_path)

    return load


def test_tools_and_options_reach_the_template(sentencepiece_folder):
    folder = sentencepiece_folder(
        chat_template="{{ tools | tojson(false) }} {{ tools | tojson(true, 1) }} "
        "{{ enable_thinking }} {{ add_generation_prompt }} {{ messages[1].reasoning_content }}"
    )
    messages = [MESSAGES[0], MESSAGES[1] | {"reasoning": "Because."}]
    ours = load_chat_template(folder).render(
        messages, tools=TOOLS, chat_template_kwargs={"enable_thinking": False}
    )
    assert ours == rendered_by_transformers(folder, messages, tools=TOOLS, enable_thinking=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "LlamaTokenizerFast"},
        {"tokenizer_class": "LlamaTokenizer", "bos_token": None},
        {"tokenizer_class": "CodeLlamaTokenizer"},
        {"tokenizer_class": "Qwen2Tokenizer", "turn_token": "<|im_end|>"},
        {"tokenizer_class": "GPT2Tokenizer", "extra_special_tokens": {"turn_token": "<s>"}},
        {"turn_token": {"__type": "AddedToken", "content": "<|im_end|>"}},
    ],
)
def test_named_tokens_render_as_in_transformers(converted_folder, collected, settings):
    names = ("bos", "eos", "unk", "pad", "turn")
    template = "|".join(f"{{{{ {name}_token }}}}" for name in names)
    (converted_folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": template})
    )
    expected = rendered_by_transformers(converted_folder)
    assert expected != "||||"
    for folder in (converted_folder, collected(converted_folder)):
        assert load_chat_template(folder).render(MESSAGES) == expected


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("edge", ["", "\n", "\n  ", " \n\n"])
def test_tools_choose_the_tool_use_template(sentencepiece_folder, collected, listed, edge):
    macro = "{% macro name(tool) %}{{ tool.function.name }}{% endmacro %}"
    sources = {
        "default": f"{edge}{{% if true %}}plain{{% endif %}}{edge}",
        "tool_use": f"{edge}{macro}{{{{ name(tools[0]) }}}}{edge}",
    }
    entries = [{"name": name, "template": source} for name, source in sources.items()]
    source = sentencepiece_folder(chat_template=entries if listed else None)
    if not listed:
        (source / "chat_template.jinja").write_text(sources["default"])
        (source / "additional_chat_templates").mkdir()
        (source / "additional_chat_templates/tool_use.jinja").write_text(sources["tool_use"])
    folder = collected(source)
    for tools in (None, TOOLS):
        expected = rendered_by_transformers(source, tools=tools)
        assert load_chat_template(folder).render(MESSAGES, tools=tools) == expected
        assert rendered_by_transformers(folder, tools=tools) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ '>' + messages[0].content }}", ">one two"),
        ("{{ messages[0].content }}", "one two"),
        ("{% set c = messages[0].content %}{{ c if c is string else c | tojson }}", "one two"),
        ("{{ messages[0].content if messages[0].content is string }}, one two", "one two, one two"),
        ("{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}", "[one ][two]"),
        (
            "{{ messages[0].content if messages[0].role == 'user' else messages[0].text }}",
            "one two",
        ),
    ],
)
def test_text_parts_are_joined_unless_the_template_reads_them(template_of, source, expected):
    assert template_of(source).render([{"role": "user", "content": PARTS}]) == expected


@pytest.mark.parametrize(
    "content",
    ["m.content", "'' + m.content", "'' if m.content is none else raise_exception('not None')"],
)
def test_a_tool_call_needs_no_content(template_of, content):
    template = template_of(
        "{% set m = messages[0] %}{{ " + content + " }}{{ m.tool_calls[0].function.name }}"
    )
    assert template.render([CALL]) == "add"


@pytest.mark.parametrize(
    ("messages", "arguments", "fault"),
    [
        ("Hello", {}, "messages ('Hello') is not a list of dicts"),
        (MESSAGES[0], {}, "messages ({"),
        (None, {}, "messages (None) is not a list"),
        ([], {}, "messages is empty"),
        (["Hello"], {}, "messages[0] ('Hello') is not a dict"),
        ([{"content": "a"}], {}, "messages[0] has no role"),
        ([{"role": 1, "content": "a"}], {}, "messages[0].role (1) is not"),
        ([{"role": "user", "content": None}], {}, "messages[0] has no content"),
        ([{"role": "user", "content": 5}], {}, "messages[0].content (5) is not text"),
        ([{"role": "user", "content": b"a"}], {}, "messages[0].content (b'a') is not text"),
        ([{"role": "user", "content": "\udce9"}], {}, "messages[0].content is not valid Unicode"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "messages[0].content[0].type"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "messages[0].content[0].text"),
        ([CALL], {}, "messages[0] has no content, and the chat template does not read its tool_"),
        (MESSAGES, {"tools": TOOLS}, "tools were given, but the chat template"),
        (MESSAGES, {"tools": TOOLS[0]}, "tools ({"),
        (MESSAGES, {"tools": [len]}, "tools[0] (<built-in function len>) is not a dict"),
        (MESSAGES, {"chat_template_kwargs": "a"}, "chat_template_kwargs ('a') is not a dict"),
        (MESSAGES, {"chat_template_kwargs": {"m": 1}}, "chat_template_kwargs has 'm', which the"),
        (MESSAGES, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs has 'mess"),
    ],
)
def test_a_wrong_argument_is_refused_by_its_name(template_of, messages, arguments, fault):
    template = template_of("{% for m in messages %}{{ m.role + m.content }}{% endfor %}")
    with pytest.raises(LoweringError) as refused:
        template.render(messages, **arguments)
    assert str(refused.value).startswith(fault)
