"""`python -m semiopen.serve`: `transformers serve`, able to load a package.

That server ignores `auto_map`, so it must be given the class. It loads the model in a spawned
process, which imports this module again, so that is done on import and not in `main`.
"""

from semiopen import SemiOpenModel
from semiopen.runtime.compat.transformers import offer_to_the_server
from semiopen.runtime.endpoint.command import log_own_errors_in_a_line, main

offer_to_the_server(SemiOpenModel)
log_own_errors_in_a_line()

if __name__ == "__main__":
    main()
