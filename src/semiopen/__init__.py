"""Ship an LLM on-premises with its bottom layers sealed and the rest open.

    import semiopen

    semiopen.pack("HuggingFaceTB/SmolLM2-135M-Instruct", "package", epsilon=0.05)
    model = semiopen.SemiOpenModel.from_pretrained("package")

The names in `__all__` are the public API. Every submodule is private.
"""

import lazy_loader

__version__ = "0.2.0"

# Lazily, so that the command line and the enclave load only what they need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
