"""Compiles a grammar once, to find its faults. As a module, in a process that may crash."""

import re

from foveal import child
from foveal.errors import RequestError
from foveal.grammar.writer import Grammar


def check(grammar: Grammar) -> None:
    if not (fault := _fault(grammar.lark)):
        return
    faults = ((param, _fault(part)) for param, part in grammar.parts.items())
    param, fault = next((pair for pair in faults if pair[1]), (next(iter(grammar.parts)), fault))
    raise RequestError(
        f"cannot be enforced ({fault}). Simplify it.", param=param, code="invalid_grammar"
    )


def _fault(lark: str) -> str:
    from llguidance import LLMatcher

    try:
        report: str = LLMatcher.validate_grammar(lark)
    except UnicodeError:
        return "it holds half a character"
    # The cause alone: the rest quotes the grammar, and places that the caller never wrote.
    regex_error = re.search(r"(?m)^error: (.*)", report)
    cause = regex_error[1] if regex_error else report.partition("\n")[0]
    return re.sub(r"^(at \d+\(\d+\): |failed to compile JSON schema: )*", "", cause)[:200]


if __name__ == "__main__":
    child.serve(check)
