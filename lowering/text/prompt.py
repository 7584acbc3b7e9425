"""A chat that a template has rendered, and its ids when what the chat says is only text."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from lowering.errors import LoweringError
from lowering.text.disguise import Disguise
from lowering.text.template import Template
from lowering.text.template_environment import to_json
from lowering.text.vocabulary import Occurrence, Vocabulary

_QUESTION, _ANSWER, _NEXT_QUESTION = "First question", "First answer", "Next question"
_PLAIN_CHAT = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _NEXT_QUESTION},
]


@dataclass(frozen=True)
class Prompt:
    template: Template
    own: Mapping[str, Any]
    """The variables that speak for the template, such as `bos_token`."""
    said: Mapping[str, Any]
    """The variables that come from the caller: messages, tools and options."""

    def render(self) -> str:
        return self.template.render({**self.own, **self.said})

    def render_disguised(self, disguise: Disguise) -> str:
        return self.template.render_disguised({**self.own, **disguise.variables(self.said)})

    def saying(self, **changes: Any) -> "Prompt":
        return replace(self, said={**self.said, **changes})


def encode_as_text(prompt: Prompt, text: str, vocabulary: Vocabulary) -> list[int]:
    """Encode a prompt's text, and read as control tokens only those that its template wrote."""
    ids, found = vocabulary.locate(text)
    controls = {token for token, added in vocabulary.added.items() if added.special}
    if any(one.token not in controls for one in found):
        controls |= _turn_markers(prompt, vocabulary)
    spellings = {text[start:stop] for token, start, stop in found if token in controls}
    disguise = Disguise(spellings, text)
    if disguise.hide(dict(prompt.said)) == prompt.said:
        return ids

    try:
        disguised = prompt.render_disguised(disguise)
    except LoweringError:  # the template demands one of the signs, so only whole tokens can be seen
        said = to_json(prompt.said)
        if any(spelling in said for spelling in spellings):
            raise
        return ids
    if disguise.show(disguised) != text:
        # The template noticed the stand-ins, as one that sorts or escapes its inputs does. Unless
        # the true text has just the template's control tokens, the second rendering replaces it.
        _, own = vocabulary.locate(disguised)
        if _among(controls, own) == _among(controls, found):
            return ids
        text = disguise.show(disguised)
        ids, found = vocabulary.locate(text)
    kept = [
        one
        for one in found
        if one.token not in controls or disguised.startswith(text[one.start : one.stop], one.start)
    ]
    return ids if kept == found else vocabulary.encode_around(text, kept, controls)


def _among(tokens: set[int], found: list[Occurrence]) -> list[int]:
    return [one.token for one in found if one.token in tokens]


def _turn_markers(prompt: Prompt, vocabulary: Vocabulary) -> set[int]:
    """Find the added tokens that end and open turns. DeepSeek does not declare its own special.

    They are all between an answer and the next question, and the first after a question. Later ones
    there, such as an empty `<think></think>`, belong to the answer.
    """
    with suppress(LoweringError):  # a template that refuses a plain chat shows none
        text = replace(prompt, said={"messages": _PLAIN_CHAT}).render()
        question, answer, following = map(text.find, (_QUESTION, _ANSWER, _NEXT_QUESTION))
        if 0 <= question < answer < following:
            _, found = vocabulary.locate(text)
            found = [one for one in found if text[one.start : one.stop].strip()]
            before_answer = [one.token for one in found if question < one.start < answer]
            after_answer = [one.token for one in found if answer < one.start < following]
            return {*before_answer[:1], *after_answer}
    return set()
