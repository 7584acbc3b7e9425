"""The tokens at which llama.cpp stops. It knows most of them by their spelling alone."""

from gguf import TokenType

from lowering.readers.gguf.vocabulary import Vocabulary

_ENDINGS = {
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
}

# Filling in the middle ends at padding, or at the next repository or file. A key outranks these.
_PADDING = ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]")
_REPOSITORY = ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>")
_SEPARATOR = ("<|file_sep|>", "<|plamo:file_separator|>")

END_SPELLINGS = {*_ENDINGS, *_PADDING, *_REPOSITORY, *_SEPARATOR}
"""Every spelling that can make a token an end."""

# Beside all the tokens of one of these sets, a spelling is no end.
_EXCEPTIONS = {
    "<|end|>": [  # it closes one message of several in a turn
        {"<|return|>", "<|call|>"},
        {"<|return|>", "<|calls|>"},
        {"<|flush|>", "<|call|>"},
        {"<|flush|>", "<|calls|>"},
    ],
    "</s>": [  # it is HTML
        {"<|tool_response>"},
        {"<|plamo:eos|>"},
        {'<rfl:parameter name="'},
        {"<eos>", "<end_of_turn>", "</strong>"},  # Gemma 2 and 3, though llama.cpp stops there
    ],
}


def end_tokens(vocabulary: Vocabulary) -> set[int]:
    """Return the ends that the keys name, Ollama's list among them, and those known by spelling."""
    keyed = [vocabulary.eos_token_id, vocabulary.eot_token_id, vocabulary.eom_token_id]
    keyed += [*vocabulary.eos_token_ids, *(token for token, _ in _infilling_ends(vocabulary))]
    spelled, excepted = _spelled_ends(vocabulary)
    named = {token for token in keyed if token is not None and _exists(token, vocabulary)}
    return (named | spelled) - excepted


def with_control_tokens(vocabulary: Vocabulary) -> Vocabulary:
    """Make each end that is known by its spelling a control token, whatever type the file gave."""
    spelled, excepted = _spelled_ends(vocabulary)
    types = list(vocabulary.types)
    for token in spelled - excepted:
        if types[token] != TokenType.UNKNOWN:
            types[token] = TokenType.CONTROL
    return vocabulary.model_copy(update={"token_type": types})


def _spelled_ends(vocabulary: Vocabulary) -> tuple[set[int], set[int]]:
    """Find the tokens that are spelled as ends, and those of them that are none in this file."""
    ids = {text: token for token, text in enumerate(vocabulary.tokens)}
    spellings = ids.keys() & _ENDINGS
    for token, markers in _infilling_ends(vocabulary):
        if token is None or not _exists(token, vocabulary):
            spellings.update([marker for marker in markers if marker in ids][:1])
    # llama.cpp stops even at Qwen's `</s>`, which is only a word of HTML and no end of its model's.
    if "</s>" in ids and vocabulary.types[ids["</s>"]] == TokenType.NORMAL:
        spellings.remove("</s>")
    excepted = {
        text
        for text, companions in _EXCEPTIONS.items()
        if text in spellings and any(ids.keys() >= together for together in companions)
    }
    return {ids[text] for text in spellings}, {ids[text] for text in excepted}


def _infilling_ends(vocabulary: Vocabulary) -> list[tuple[int | None, tuple[str, ...]]]:
    return [
        (vocabulary.fim_pad_token_id, _PADDING),
        (vocabulary.fim_rep_token_id, _REPOSITORY),
        (vocabulary.fim_sep_token_id, _SEPARATOR),
    ]


def _exists(token: int, vocabulary: Vocabulary) -> bool:
    """Say whether an id is a token's. A file that lists no tokens is taken at its word."""
    return token >= 0 and (token < len(vocabulary.tokens) or not vocabulary.tokens)
