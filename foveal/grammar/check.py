"""Compiles a grammar to find its errors. Run as a module, it does so in a child process."""

import re

from foveal.errors import RequestError
from foveal.grammar.writer import Grammar
from foveal.utils import process

_MAX_FORCED = 50_000  # bytes of forced text, which is about where llguidance gives up


def check(grammar: Grammar) -> None:
    if not (fault := _fault(grammar.lark)):
        return
    faults = ((param, _fault(part)) for param, part in grammar.parts.items())
    param, fault = next((pair for pair in faults if pair[1]), (next(iter(grammar.parts)), fault))
    raise RequestError(
        f"cannot be enforced ({fault}). Correct or simplify it.",
        param=param,
        code="invalid_grammar",
    )


def _fault(lark: str) -> str:
    from llguidance import LLMatcher

    try:
        report: str = LLMatcher.validate_grammar(lark)
    except UnicodeError:
        return "it holds half a character"
    if not report and not _can_begin(lark):
        return "no text of a usable length fits it, as when a required property holds itself"
    # Only the cause is kept. The rest quotes our grammar, which the caller never saw.
    regex_error = re.search(r"(?m)^error: (.*)", report)
    cause = regex_error[1] if regex_error else report.partition("\n")[0]
    return re.sub(r"^(at \d+\(\d+\): |failed to compile JSON schema: )*", "", cause)[:200]


def _can_begin(lark: str) -> bool:
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), lark, log_level=0)
    forced = matcher.compute_ff_bytes()
    matcher.compute_logit_bias()
    return not matcher.is_error() and len(forced) < _MAX_FORCED


if __name__ == "__main__":
    process.serve(check)
