"""`python -m semiopen.serve`: `transformers serve`, able to load a package.

That server ignores `auto_map`, so it must be given the class. It loads the model in a spawned
process, which imports this module again, so that is done on import and not in `main`.
"""

import typer
from transformers.cli.serve import Serve

from semiopen import SemiOpenModel
from semiopen.runtime.compat.transformers import offer_to_the_server

offer_to_the_server(SemiOpenModel)


def main() -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(Serve)
    app(prog_name="python -m semiopen.serve")


if __name__ == "__main__":
    main()
