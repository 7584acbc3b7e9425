"""`lowering run`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated

from typer import Argument, Option

import lowering
from lowering.passes.errors import LoweringError
from lowering.tools.commands.options import Folder, Provider, Threads

Messages = list[Mapping[str, str]]


def run(
    folder: Folder,
    prompt: Annotated[str | None, Argument(help="Without one, an interactive chat starts.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message for the chat template.")] = None,
    max_new_tokens: Annotated[int, Option(help="The most tokens in a reply.")] = 1024,
    temperature: Annotated[float, Option(help="0 always picks the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(help="Sample among this many likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Sample within this share of the probability.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    guess: Annotated[
        bool, Option(help="Check guesses from repeats in the context. Only the speed changes.")
    ] = True,
    provider: Provider = None,
    threads: Threads = None,
) -> None:
    """Write a reply to a prompt, or chat."""
    if prompt == "":
        raise LoweringError("the prompt is empty; leave it out to chat")
    session = lowering.Session(folder, provider, threads)
    if not raw and session.tokenizer and session.chat_template is None:
        print(f"{folder} has no chat template, so the text is continued as it is.", file=sys.stderr)
        raw = True
    if raw and system is not None:
        raise LoweringError("--system needs a chat template, and none is in use")
    sequence = session.sequence()

    def reply(messages: Messages) -> Iterator[str]:
        last = messages[-1]["content"]
        write = (
            partial(session.stream, last)
            if raw
            else partial(session.chat, messages, sequence=sequence)
        )
        return write(max_new_tokens, temperature, top_k=top_k, top_p=top_p, seed=seed, guess=guess)

    opening: Messages = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        _converse(reply, opening)
    else:
        _show(reply([*opening, {"role": "user", "content": prompt}]), [])


def _converse(reply: Callable[[Messages], Iterator[str]], opening: Messages) -> None:
    messages = opening
    for line in _lines():
        if line.strip() == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        pieces: list[str] = []
        try:
            with suppress(KeyboardInterrupt):
                _show(reply(asked), pieces)
        except LoweringError as error:
            if not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)
        else:
            messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        print("Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves.", file=sys.stderr)
    if at_terminal := interactive and sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and history)
    with suppress(EOFError):
        while True:
            if (line := input("> " if at_terminal else "")).strip():
                yield line


def _show(text: Iterable[str], pieces: list[str]) -> None:
    """Print the text as it comes. `pieces` keeps what was printed, even after an interrupt."""
    try:
        for piece in text:
            pieces.append(piece)
            print(piece, end="", flush=True)
    except BaseException:
        print(end="\n" * bool(pieces))
        raise
    print(flush=True)
