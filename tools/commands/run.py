"""`lowering run`."""

import errno
import sys
from functools import partial
from pathlib import Path
from threading import Timer
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import lowering
from lowering.errors import LoweringError
from lowering.tools.commands.options import Folder, Provider, Threads
from lowering.tools.commands.streams import tell

if TYPE_CHECKING:
    from lowering.runtime.options import Options

_PUBLISHERS = "the model's"
_MOST_CHARACTERS_A_TOKEN = 32


def run(
    folder: Folder,
    prompt: Annotated[
        str | None, Argument(help="Piped text is added to it. With neither, a chat starts.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message for the chat template.")] = None,
    max_new_tokens: Annotated[int, Option(help="The most tokens in a reply.")] = 1024,
    temperature: Annotated[
        float | None, Option(show_default=_PUBLISHERS, help="0 always picks the likeliest token.")
    ] = None,
    top_k: Annotated[
        int | None,
        Option(show_default=_PUBLISHERS, help="Sample among this many tokens. 0 is all of them."),
    ] = None,
    top_p: Annotated[
        float | None,
        Option(show_default=_PUBLISHERS, help="Sample within this share of the probability."),
    ] = None,
    min_p: Annotated[
        float | None,
        Option(show_default=_PUBLISHERS, help="Leave out tokens below this share of the best."),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        Option(show_default=_PUBLISHERS, help="Above 1, tokens in the context are less likely."),
    ] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    guess: Annotated[
        bool, Option(help="Check guesses from repeats and from --draft. Only the speed changes.")
    ] = True,
    draft: Annotated[
        Path | None,
        Option(metavar="DIR", help="A small export with the same tokenizer, to guess tokens."),
    ] = None,
    provider: Provider = None,
    threads: Threads = None,
) -> None:
    """Write a reply to a prompt, or chat."""
    from lowering.tools.commands.conversation import Conversation

    session = lowering.Session(folder, provider, threads, draft=draft if guess else None)
    if session.tokenizer and not raw and session.chat_template is None:
        tell(f"{folder} has no chat template, so the text is continued as it is.")
        raw = True
    if raw and system is not None:
        raise LoweringError("--system needs a chat template, and none is in use")

    defaults = session.sampling_defaults
    if temperature is None:
        samples = any(limit is not None for limit in (top_k, top_p, min_p))
        temperature = defaults.temperature or float(samples)
    options: Options = {
        "top_k": defaults.top_k if top_k is None else top_k or None,
        "top_p": defaults.top_p if top_p is None else top_p,
        "min_p": defaults.min_p if min_p is None else min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "guess": guess,
    }
    conversation = Conversation(session, raw, system, max_new_tokens, temperature, options)
    typing = sys.stdin is not None and sys.stdin.isatty()
    if typing and prompt is None:
        conversation.hold()
        return
    piped = "" if typing or sys.stdin is None else _piped_text(session.interface.maximum_context)
    piped = piped if raw else piped.rstrip("\n")
    if not (prompt or piped):
        raise LoweringError("the prompt is empty; to chat, leave it out and run in a terminal")
    conversation.answer("\n\n".join(filter(None, [prompt, piped])))


def _piped_text(context: int) -> str:
    """Read standard input as UTF-8."""
    most = context * _MOST_CHARACTERS_A_TOKEN
    notice = Timer(3, partial(tell, "Waiting for standard input to end. To skip it: < /dev/null"))
    notice.start()
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stream:
            text = stream.read(most + 1)
    except UnicodeDecodeError as error:
        raise LoweringError(f"standard input is not UTF-8 text: {error}") from None
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves it open for writing only
            return ""
        raise LoweringError(f"standard input: {error.strerror}") from None
    finally:
        notice.cancel()
    if len(text) > most:
        raise LoweringError(
            f"standard input has over {most:,} characters, which is too long for the model's "
            f"context of {context:,} tokens"
        )
    return text
