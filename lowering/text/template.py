"""One Jinja template from a checkpoint: what it reads, and what it writes."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jinja2 import Template as CompiledTemplate
from jinja2 import meta, nodes

from lowering.errors import LoweringError
from lowering.text.disguise import compile_seeing_through
from lowering.text.files import reading
from lowering.text.template_environment import TemplateEnvironment


class Template:
    def __init__(self, origin: object, source: str) -> None:
        self.origin, self.source = origin, source
        with reading(origin):
            self._compiled = TemplateEnvironment().from_string(source)

    @cached_property
    def variables(self) -> set[str]:
        """The names that it reads from its caller."""
        return meta.find_undeclared_variables(self._tree())

    @cached_property
    def keys(self) -> set[object]:
        """The attributes and constants that it names, and so the keys that it can look up."""
        tree = self._tree()
        attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
        return attributes | {node.value for node in tree.find_all(nodes.Const)}

    def render(self, variables: Mapping[str, Any]) -> str:
        return self._run(self._compiled, variables)

    def render_disguised(self, variables: Mapping[str, Any]) -> str:
        """Render with the variables that a `Disguise` gives."""
        return self._run(self._seeing_through, variables)

    @cached_property
    def _seeing_through(self) -> CompiledTemplate:
        return compile_seeing_through(self.source)

    def _tree(self) -> nodes.Template:
        return self._compiled.environment.parse(self.source)

    def _run(self, compiled: CompiledTemplate, variables: Mapping[str, Any]) -> str:
        try:
            return compiled.render(variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise LoweringError(f"{self.origin}: the chat template failed: {error}") from error
