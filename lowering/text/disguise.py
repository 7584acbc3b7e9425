"""Telling the control tokens that a chat template writes from those that its inputs spell.

The chat is rendered a second time, with a stand-in for each sign in the inputs that a control token
uses. That text lines up with the true one, and the control tokens left in it are the template's
own, however it cuts and joins what it is given. The template sees through the stand-ins whenever
it compares or searches, so both renderings take the same branches.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context

from lowering.text.stand_ins import unused_characters
from lowering.text.template_environment import TemplateEnvironment, to_json

_DISGUISE = "the disguise"  # its name among the variables, which no template can write

# Templates look keys up by their letters, and JSON escapes quotes, so those stay as they are.
_SIGN = re.compile(r"""[^\w\s"'\\]""")

_SEARCHING_METHODS = {
    *("split", "rsplit", "partition", "rpartition", "replace", "count"),
    *("find", "rfind", "index", "rindex", "startswith", "endswith", "removeprefix", "removesuffix"),
}
_STRIPPING_METHODS = {"strip", "lstrip", "rstrip"}


class Disguise:
    """Stand-ins for the signs in some tokens, made of characters that a text does not use."""

    def __init__(self, tokens: Iterable[str], text: str) -> None:
        signs = sorted({sign for token in tokens for sign in _SIGN.findall(token) or token[:1]})
        stand_ins = dict(zip(signs, unused_characters(text), strict=False))
        self._hiding = str.maketrans(stand_ins)
        self._showing = str.maketrans({stand_in: sign for sign, stand_in in stand_ins.items()})

    def hide(self, value: Any) -> Any:
        return _translated(value, self._hiding)

    def show(self, value: Any) -> Any:
        return _translated(value, self._showing)

    def as_in(self, text: str, sought: Any) -> Any:
        """Give what is sought the form that it has in a text."""
        if isinstance(sought, tuple):
            return sought + self.hide(sought)
        hidden = self.hide(sought)
        return hidden if isinstance(sought, str) and hidden in text else sought

    def variables(self, hidden: Mapping[str, Any]) -> dict[str, Any]:
        """Return the variables for a template that `compile_seeing_through` made."""
        return {name: self.hide(value) for name, value in hidden.items()} | {_DISGUISE: self}


def compile_seeing_through(source: str) -> Template:
    """Compile a template that treats disguised inputs as it treats the true ones."""
    environment = _SeeingEnvironment()
    tree = environment.parse(source)
    for comparison in list(tree.find_all(nodes.Compare)):
        comparison.expr = _shown(comparison.expr)
        for operand in comparison.ops:
            operand.expr = _shown(operand.expr)
    tree.set_environment(environment)
    return environment.from_string(tree)


def _shown(value: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(value, "show", [], [], None, None, lineno=value.lineno)


class _SeeingEnvironment(TemplateEnvironment):
    def __init__(self) -> None:
        super().__init__()
        self.filters["show"] = pass_context(lambda context, value: context[_DISGUISE].show(value))
        self.filters["tojson"] = _disguised_json
        self.filters["replace"] = _filter(self, "replace")
        self.filters["trim"] = _filter(self, "strip")

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if arguments and isinstance(text := getattr(function, "__self__", None), str):
            disguise, (first, *rest) = context[_DISGUISE], arguments
            if function.__name__ in _SEARCHING_METHODS:
                arguments = (disguise.as_in(text, first), *rest)
            elif function.__name__ in _STRIPPING_METHODS and first:
                arguments = (first + disguise.hide(first), *rest)
        return super().call(context, function, *arguments, **keywords)


def _filter(environment: _SeeingEnvironment, method: str) -> Callable[..., Any]:
    """Make a filter that calls a method of strings, as the template itself would."""

    @pass_context
    def apply(context: Context, value: Any, *arguments: Any, **keywords: Any) -> Any:
        function = getattr(str(value), method)
        return environment.call(context, function, *arguments, *keywords.values())

    return apply


@pass_context
def _disguised_json(context: Context, value: Any, *arguments: Any, **keywords: Any) -> str:
    """Write JSON, with stand-ins for the true signs even where `ensure_ascii` would escape them."""
    disguise: Disguise = context[_DISGUISE]
    written = to_json(value, *arguments, **keywords)
    true = to_json(disguise.show(value), *arguments, **keywords)
    return written if disguise.show(written) == true else str(disguise.hide(true))


def _translated(value: Any, table: Mapping[int, str]) -> Any:
    if isinstance(value, str):
        return value.translate(table)
    if isinstance(value, dict):
        return {_translated(key, table): _translated(item, table) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_translated(item, table) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
