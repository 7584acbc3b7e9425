import pytest
from transformers import AutoTokenizer

from lowering.passes.errors import LoweringError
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
