"""The process that compiles grammars and checks answers, each in a fork with limited time."""

from foveal.grammar.compiler import GrammarRequest
from foveal.protocol.constraint import Constraint
from foveal.utils import forks, process


def main() -> None:
    # The forks inherit what the libraries import and build on their first use.
    schema = {"type": "array", "items": {"pattern": "a"}, "uniqueItems": True}
    GrammarRequest(Constraint("json", schema, "schema")).compile()
    process.serve(forks.run_in_fork)


if __name__ == "__main__":
    main()
