"""The calls that callbacks make on environments. Each is kept as text, so that later environments can repeat it."""

import ast
from functools import partial
from typing import Any

import gymnasium

from rl_cluster.errors import JobError
from rl_cluster.job_file import PYTHON_OBJECT, plain


def as_literal(value: Any) -> str | None:
    """Text that `from_literal` turns back into the value, if that is plain data."""
    return None if PYTHON_OBJECT in (text := repr(plain(value))) else text


class _NotFinite(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(float(node.id))  # Python writes `inf` and `nan`, but has no such literals.


def from_literal(text: str) -> Any:
    return ast.literal_eval(_NotFinite().visit(ast.parse(text, mode="eval")))


def make_call(env: Any, call: str) -> None:
    name, arguments, keywords = from_literal(call)
    single = isinstance(env, gymnasium.Env)
    try:
        method = (env.get_wrapper_attr if single else partial(getattr, env))(name)
    except AttributeError:
        advice = "" if single else "; this is its vector environment, so set backend: plain to reach the single ones"
        raise JobError(f"call_envs: the environment has no method {name!r}{advice}") from None
    method(*arguments, **keywords)
