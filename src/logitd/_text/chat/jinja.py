"""The sandboxed Jinja dialect in which transformers runs chat templates."""

import json
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from logitd._text.chat.transcript import GENERATION

PACE = "logitd pace"
"""The variable with a function to call in every turn of a loop. No template can spell it."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        edge = nodes.Output([nodes.Filter(nodes.Const(None), GENERATION, [], [], None, None)])
        return nodes.Scope([edge, *body, edge]).set_lineno(line)


class _PublicNamespace(Namespace):
    """Refuses names such as `__html__`, which Python could call outside the sandbox."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


class _DictMaker:
    """`dict` less its methods. The sandbox stops `m.update()`, but not `dict.update(m)`."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter, without Jinja's sorting and HTML escapes, as models were trained."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@jinja2.pass_context
def _pace(context: Context, _: None) -> None:
    if pace := context.parent.get(PACE):
        pace()


@jinja2.pass_context
def _edge(context: Context, _: None) -> Any:
    return context.parent.get(GENERATION, "")


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters |= {"tojson": _to_json, PACE: _pace, GENERATION: _edge}
    environment.globals.update(
        raise_exception=_raise_exception, namespace=_PublicNamespace, dict=_DictMaker()
    )
    return environment


def variables_of(source: str) -> set[str]:
    """Those that a template reads and does not set."""
    return meta.find_undeclared_variables(_environment().parse(source))


def compile_template(source: str) -> jinja2.Template:
    environment = _environment()
    tree = environment.parse(source)
    # Some templates take time in the square of the messages, and must be able to stop.
    for loop in list(tree.find_all(nodes.For)):
        call = nodes.ExprStmt(nodes.Filter(nodes.Const(None), PACE, [], [], None, None))
        loop.body.insert(0, call.set_lineno(loop.lineno).set_environment(environment))
    return environment.from_string(tree)
