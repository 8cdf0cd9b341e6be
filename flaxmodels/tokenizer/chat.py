"""Chat templates. They come with a checkpoint, so they run in jinja2's sandbox."""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from flaxmodels.configs.errors import UserError


def render(template: str, **variables: Any) -> str:
    try:
        return _compile(template).render(**variables)
    except Exception as error:  # A template can raise whatever its expressions do.
        raise UserError(f"The chat template failed: {error}") from error


class _GenerationTag(jinja2.ext.Extension):
    """Templates may mark replies with {% generation %}; the mark itself writes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # jinja2's own filter escapes for HTML, which no model was trained on.
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(template)
