"""Fetching Debian's packages from the builder's own mirror, with no root.

apt keeps the builder's proxies and credentials, but has lists of its own and trusts only Debian's
keyring. So neither another repository nor a pin of the builder's can put a package in the image.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from semiopen.formats.errors import SourceError
from semiopen.vendor_sdk.image import recipe
from semiopen.vendor_sdk.image.inputs.fetcher import run_fetcher

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

_SUITES = "bullseye|bookworm|trixie|forky|duke|sid|(old)*stable|testing|unstable"
_ELSEWHERE = "Build on Debian, for which a container will do, or pass --inputs."
_SETTINGS = """\
#clear APT::Architectures;
#clear APT::Default-Release;
#clear APT::Update;
APT::Architecture "amd64";
APT::Get::AllowUnauthenticated "false";
APT::Update::Error-Mode "any";
Acquire::AllowInsecureRepositories "false";
Acquire::AllowWeakRepositories "false";
"""


def fetch_debs(folder: Path) -> None:
    if shutil.which("apt-get") is None:
        raise SourceError("This machine has no apt, to fetch Debian's packages.", _ELSEWHERE)
    if not KEYRING.is_file():
        raise SourceError(
            f"This machine lacks {KEYRING}, to check Debian's packages.",
            "Install debian-archive-keyring, or pass --inputs.",
        )
    main, security = _mirrors(""), _mirrors("-security")
    # Apart, or apt would prefer the later release's build of every package.
    with _private_apt({recipe.RELEASE: main, f"{recipe.RELEASE}-security": security}) as options:
        _download(options, [*recipe.SYSTEM, _newest_kernel(options)], folder)
    with _private_apt({recipe.FIRMWARE_RELEASE: main}) as options:
        _download(options, recipe.FIRMWARE, folder)


def _mirrors(suffix: str) -> list[str]:
    """Those of the builder's sources that may be Debian's archive, the likeliest first."""
    # apt reads its own sources, in whichever format they are.
    command = ["apt-get", "indextargets", "--no-release-info"]
    listed = run_fetcher(
        [*command, "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)", "Created-By: Packages"],
        "apt cannot read its sources",
        "Mend them, or pass --inputs.",
    )
    entry = re.compile(rf"(\S+) ({_SUITES}){suffix} main")
    found = [match[1] for match in map(entry.fullmatch, listed.splitlines()) if match]
    if not found and suffix:
        raise SourceError(
            "apt's sources name no mirror of Debian's security updates.",
            f"Add the suite {recipe.RELEASE}-security to them, or pass --inputs.",
        )
    if not found:
        raise SourceError("apt's sources name no mirror of Debian.", _ELSEWHERE)
    return sorted(dict.fromkeys(found), key=lambda uri: not uri.endswith(f"/debian{suffix}/"))


@contextmanager
def _private_apt(mirrors: Mapping[str, Sequence[str]]) -> Iterator[list[str]]:
    """The options of an apt that knows just these suites, each from its first mirror that works."""
    with tempfile.TemporaryDirectory(prefix="semiopen-apt-") as name:
        state = Path(name)
        for folder in ("lists/partial", "cache/archives/partial", "sources", "nothing"):
            (state / folder).mkdir(parents=True)
        (state / "empty").touch()
        (state / "apt.conf").write_text(_SETTINGS)
        places = {
            "Dir::Cache": "cache",
            "Dir::Cache::pkgcache": "cache/packages",
            "Dir::Cache::srcpkgcache": "cache/sources",
            "Dir::Etc::Preferences": "empty",
            "Dir::Etc::PreferencesParts": "nothing",
            "Dir::Etc::SourceList": "empty",
            "Dir::Etc::SourceParts": "sources",
            "Dir::State::Lists": "lists",
            "Dir::State::extended_states": "empty",
            "Dir::State::status": "empty",
        }
        options = ["--config-file", str(state / "apt.conf")]
        options += [f"--option={key}={state / place}" for key, place in places.items()]
        for suite, uris in mirrors.items():
            _add_suite(options, state / "sources" / f"{suite}.list", suite, uris)
        yield options


def _add_suite(options: Sequence[str], source: Path, suite: str, uris: Sequence[str]) -> None:
    errors = []
    for uri in uris:
        source.write_text(f"deb [target=Packages signed-by={KEYRING}] {uri} {suite} main\n")
        try:
            run_fetcher(
                ["apt-get", *options, "update"],
                f"apt cannot list Debian's {suite}",
                "Check that your mirror has that suite and that debian-archive-keyring is up to "
                "date, or pass --inputs.",
            )
        except SourceError as error:
            errors.append(error)
        else:
            return
    raise errors[0]


def _newest_kernel(options: Sequence[str]) -> str:
    failure, hint = f"Debian's mirror has no kernel behind {recipe.KERNEL}", "Pass --inputs."
    needs = run_fetcher(["apt-cache", *options, "depends", recipe.KERNEL], failure, hint)
    if found := recipe.KERNEL_BUILD.search(needs):
        return found[0]
    raise SourceError(f"{failure}.", hint)


def _download(options: Sequence[str], names: Sequence[str], folder: Path) -> None:
    run_fetcher(
        ["apt-get", *options, "download", *names],
        "apt cannot fetch Debian's packages",
        "Try again, or pass --inputs.",
        folder,
    )
