"""Telling the control tokens that a chat template writes from those that its inputs spell.

The chat is rendered a second time, with a stand-in for each sign in the inputs that a control token
uses. That text lines up with the true one, and the control tokens left in it are the template's
own, however it cuts and joins what it is given. The template sees through the stand-ins whenever
it compares or searches, so both renderings take the same branches.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context

from lowering.text.stand_ins import unused_characters
from lowering.text.template_environment import TemplateEnvironment, to_json

_DISGUISE = "the disguise"  # its name among the variables, which no template can write

# Templates look keys up by their letters, and JSON escapes quotes, so those stay as they are.
_SIGN = re.compile(r"""[^\w\s"'\\]""")

# Methods of strings, by where their result lies in the string.
_ASKING = {"count", "find", "rfind", "index", "rindex", "startswith", "endswith"}
_KEEPING_THE_END = {"lstrip", "removeprefix"}
_KEEPING_A_PIECE = {"strip", "rstrip", "removesuffix"}
_CUTTING = {"split", "rsplit", "partition", "rpartition"}
_SEARCHING = {"replace", *_ASKING, *_KEEPING_THE_END, *_KEEPING_A_PIECE, *_CUTTING}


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

    def search(self, text: str, method: str, sought: Any, *others: Any, **keywords: Any) -> Any:
        """Call a method on the true text, and give the disguised form of what it returns."""
        if method == "replace":
            new, *count = others
            return new.join(self.search(text, "split", sought, *count))
        true = self.show(text)
        result = getattr(true, method)(self.show(sought), *others, **keywords)
        if method in _ASKING:
            return result
        if method in _KEEPING_THE_END:
            return text[len(text) - len(result) :]
        if method in _KEEPING_A_PIECE:
            return text[true.find(result) :][: len(result)]
        gap, start, pieces = len(sought) if method.endswith("split") else 0, 0, []
        for piece in result:
            pieces.append(text[start : start + len(piece)])
            start += len(piece) + gap
        return type(result)(pieces)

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
        self.filters["replace"] = self._replace
        self.filters["trim"] = self._trim

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        text = getattr(function, "__self__", None)
        # With nothing to seek, these methods look for white space, which is never disguised.
        if isinstance(text, str) and function.__name__ in _SEARCHING and any(arguments[:1]):
            function, arguments = context[_DISGUISE].search, (text, function.__name__, *arguments)
        return super().call(context, function, *arguments, **keywords)

    @pass_context
    def _replace(self, context: Context, value: Any, old: Any, new: Any, count: int = -1) -> Any:
        return self.call(context, str(value).replace, str(old), str(new), count)

    @pass_context
    def _trim(self, context: Context, value: Any, chars: str | None = None) -> Any:
        return self.call(context, (value if isinstance(value, str) else str(value)).strip, chars)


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
