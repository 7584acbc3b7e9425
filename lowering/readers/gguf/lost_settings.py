"""Settings of a publisher's tokenizer that GGUF files do not keep."""

from dataclasses import replace

from gguf import TokenType

from lowering.readers.gguf.pre_tokenizers import RULES, Rule
from lowering.readers.gguf.vocabulary import Vocabulary

# The converter makes them ordinary added tokens, so that llama.cpp prints them.
_SPECIAL_IN_GEMMA_4 = {
    *("<|channel>", "<channel|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
}
_PLAIN_IN_PHI_3 = ("<unk>", "<s>", "<|endoftext|>")
_ONLY_RULES = {"mistral3": "tekken", "qwen3vl": "qwen2"}


def word_rule(vocabulary: Vocabulary) -> Rule:
    """SmolLM3 takes whole words as Llama 3 does, and the converter names a rule that does not."""
    rule = RULES[vocabulary.pre]
    is_smollm3 = (vocabulary.architecture, vocabulary.pre) == ("smollm3", "smaug-bpe")
    return replace(rule, whole_words=True) if is_smollm3 else rule


def with_lost_settings(vocabulary: Vocabulary) -> Vocabulary:
    return _with_special_tokens(_with_rule(vocabulary))


def _with_rule(vocabulary: Vocabulary) -> Vocabulary:
    """Ollama's converter names no rule for most tokenizers, but some families have only one."""
    if vocabulary.pre != "default" or vocabulary.architecture not in _ONLY_RULES:
        return vocabulary
    return vocabulary.model_copy(update={"pre": _ONLY_RULES[vocabulary.architecture]})


def _with_special_tokens(vocabulary: Vocabulary) -> Vocabulary:
    if vocabulary.kind != "gemma4":
        return vocabulary
    types = [
        TokenType.CONTROL if text in _SPECIAL_IN_GEMMA_4 else kind
        for text, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
    ]
    return vocabulary.model_copy(update={"token_type": types})


def space_stripping_tokens(vocabulary: Vocabulary) -> set[int]:
    """Phi-3's added tokens swallow the white space after them, such as its template's line ends."""
    added = vocabulary.added_tokens() if vocabulary.architecture == "phi3" else ()
    return {token for token in added if vocabulary.tokens[token] not in _PLAIN_IN_PHI_3}
