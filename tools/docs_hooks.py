"""A MkDocs hook that fills two reference pages from the source, so that neither omits a name."""

import inspect

import semiopen
from semiopen.formats.environment import VARIABLES

# Its longest methods are in base classes, each in a file of its own.
OPTIONS = {"Licensing": "\n    options:\n      inherited_members: true"}


def variables():
    return "\n\n".join(f"`{name}`\n:   {text}" for name, text in VARIABLES.items())


def public_names():
    """One mkdocstrings block for each name, under a heading for its kind."""
    sections = {"Functions": [], "Classes": [], "Errors and warnings": []}
    for name in semiopen.__all__:
        value = getattr(semiopen, name)
        if not inspect.isclass(value):
            heading = "Functions"
        elif issubclass(value, Exception):
            heading = "Errors and warnings"
        else:
            heading = "Classes"
        sections[heading].append(f"::: semiopen.{name}{OPTIONS.get(name, '')}")
    return "\n\n".join("\n\n".join([f"## {title}", *blocks]) for title, blocks in sections.items())


FILLERS = {
    "reference/environment.md": ("<!-- The variables go here. -->", variables),
    "reference/python.md": ("<!-- The public names go here. -->", public_names),
}


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri not in FILLERS:
        return markdown
    mark, fill = FILLERS[page.file.src_uri]
    before, after = markdown.split(mark)
    return before + fill() + after
