import random

import pytest

from lowering.text.disguise import Disguise
from lowering.text.template import Template


@pytest.mark.parametrize(
    "expression",
    [
        *(f"text.{method}('<a>')" for method in ("split", "partition", "rpartition", "count")),
        *(f"text.{method}('<a>')" for method in ("find", "removeprefix", "removesuffix")),
        *(f"text.{method}('<> ')" for method in ("strip", "lstrip", "rstrip")),
        "text.rsplit('>', maxsplit=1)",
        "text.split()",
        "text.startswith(('<', '>'))",
        "text.replace('<', '<<', 2)",
        "text | replace('<a>', 1) | trim('<')",
        "['><' in text, text == '<a>', '<a>' not in text.split(' ')]",
        "{text: [text]} | tojson(true)",
    ],
)
def test_a_template_sees_through_the_stand_ins(expression):
    template = Template("test", "{% set text = said + own + said %}{{ " + expression + " }}")
    disguise, chance = Disguise(["<a>"], ""), random.Random(0)
    for _ in range(100):
        said, own = ("".join(chance.choices(["<a>", *"<> é"], k=chance.randrange(4))) for _ in "ab")
        disguised = template.render_disguised({"own": own, **disguise.variables({"said": said})})
        assert disguise.show(disguised) == template.render({"own": own, "said": said})
        assert "<a>" not in disguised or {"<", ">"} & set(own) or "replace" in expression
