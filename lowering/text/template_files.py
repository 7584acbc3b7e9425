"""Finding a checkpoint's chat template among the files that may hold it."""

from collections.abc import Mapping
from pathlib import Path

from lowering.errors import LoweringError
from lowering.text.files import read_text
from lowering.text.settings import SETTINGS_FILE, Settings, read_settings_file
from lowering.text.template import Template

TEMPLATE_FILE = "chat_template.jinja"
_JSON_FILE = "chat_template.json"
_NAMED_FILES = {  # a later file outranks an earlier one of the same name
    TEMPLATE_FILE: "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
TEMPLATE_FILES = (*_NAMED_FILES, _JSON_FILE)

_NEEDS_TOOLS = "{{ raise_exception('it is only for chats with tools') }}"


def read_template(folder: Path, settings: Settings) -> Template | None:
    """Read the first that a folder has: Jinja files, the settings' entry, chat_template.json."""
    named = {
        name: Template(folder / file, source)
        for file, name in _NAMED_FILES.items()
        if (folder / file).exists() and (source := read_text(folder / file))
    }
    return join_templates(
        named
        or _listed(folder / SETTINGS_FILE, settings)
        or _listed(folder / _JSON_FILE, read_settings_file(folder / _JSON_FILE))
    )


def join_templates(named: Mapping[str, Template]) -> Template | None:
    """Make one template that chooses between `default` and `tool_use`, as transformers chooses.

    Every runtime reads a lone template, where onnxruntime-genai refuses a list of them.
    """
    default, tool_use = named.get("default"), named.get("tool_use")
    if tool_use is None:
        return default
    # The empty values and the line ends leave each branch the white space that it had as a file.
    with_tools, without = (
        source.removesuffix("\n") + "{{ '' }}"
        for source in (tool_use.source, default.source if default else _NEEDS_TOOLS)
    )
    choice = "{% if tools is defined and tools is not none %}"
    source = f"{choice}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"
    return Template((default or tool_use).origin, source)


def _listed(origin: Path, settings: Settings) -> dict[str, Template]:
    if not isinstance(listed := settings.chat_template, list):
        return {"default": Template(origin, listed)} if listed else {}
    usable = [entry for entry in listed if entry.name in _NAMED_FILES.values()]
    if listed and not usable:
        names = ", ".join(entry.name for entry in listed)
        raise LoweringError(f"{origin}: chat_template has {names} but no default")
    return {entry.name: Template(origin, entry.template) for entry in usable}
