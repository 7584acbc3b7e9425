"""How text is cut into words before byte-level BPE. GGUF stores only the name of the rule."""

from dataclasses import dataclass, replace

from tokenizers import Regex, pre_tokenizers

_GPT_2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class Rule:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    whole_words: bool = False
    """Whether a word that is a token is taken as it is, without merging up to it."""
    adds_bos: bool = False
    nfc: bool = False

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


_LLAMA_3 = Rule(
    (rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",), whole_words=True, adds_bos=True
)
_QWEN_2 = Rule((rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",), nfc=True)
_TEKKEN = replace(_LLAMA_3, patterns=(rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",))
_GPT_4O = Rule((rf"(?:{_CASED_WORDS}){_CONTRACTION}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",))
_SINGLE_DIGITS = Rule((r"\p{N}", _GPT_2_WORDS))

RULES = {
    "gpt-2": Rule((_GPT_2_WORDS,)),
    "smollm": _SINGLE_DIGITS,
    "starcoder": _SINGLE_DIGITS,
    "refact": _SINGLE_DIGITS,
    "llama-bpe": _LLAMA_3,
    "llama3": _LLAMA_3,
    "llama-v3": _LLAMA_3,
    "smaug-bpe": Rule(_LLAMA_3.patterns),
    "dbrx": Rule(_LLAMA_3.patterns),
    "gpt-4o": _GPT_4O,
    "qwen2": _QWEN_2,
    "deepseek-r1-qwen": _QWEN_2,
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
    # No publisher's rule, but llama.cpp's guess for a file that names none.
    "default": Rule((r"[\p{P}$+<=>^~|]+", _GPT_2_WORDS, r"\p{N}+", "[0-9]{3}")),
}
