"""The runs that an audit makes of one deployment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from semiopen.formats.errors import SourceError
from semiopen.vendor_sdk.audit.attacks.deployments import Deployment
from semiopen.vendor_sdk.audit.attacks.donors import Donor
from semiopen.vendor_sdk.audit.attacks.recipes import DONOR, NOTHING, RANDOM, SKIP, TABLE, why_not
from semiopen.vendor_sdk.audit.running.context import AuditContext


@dataclass(frozen=True)
class Job:
    deployment: Deployment
    attack: str
    origin: Donor | str  # A donor, or the name of another start.
    budget: int = 0
    seed: int = 0

    @property
    def donor(self) -> Donor | None:
        return self.origin if isinstance(self.origin, Donor) else None

    @property
    def start(self) -> str:
        return self.origin.name if isinstance(self.origin, Donor) else self.origin

    def __str__(self) -> str:
        start = "" if self.start in (RANDOM, NOTHING) else f" from {self.start}"
        return f"{self.attack}{start} on {self.deployment.name}"


def jobs_for(
    context: AuditContext, deployment: Deployment, budgets: Sequence[int], names: Sequence[str]
) -> Iterator[Job]:
    """A free attack runs once, at a budget of 0, and the table once for each budget."""
    donors, settings = _fitting_donors(context, deployment), context.settings
    starts: dict[str, Sequence[Donor | str]] = {
        DONOR: donors,
        TABLE: [] if why_not(TABLE, deployment) else [TABLE],
        RANDOM: [RANDOM],
    }
    origins = [origin for name in settings.starts for origin in starts[name]] or [RANDOM]
    for attack in names:
        if attack == SKIP:
            yield Job(deployment, attack, NOTHING)
        elif attack == DONOR:
            yield from (Job(deployment, attack, donor) for donor in donors)
        elif attack == TABLE:
            yield from (Job(deployment, attack, NOTHING, budget) for budget in budgets)
        else:
            yield from (
                Job(deployment, attack, origin, budget, seed)
                for budget in budgets
                for origin in origins
                for seed in settings.seeds
            )


def _fitting_donors(context: AuditContext, deployment: Deployment) -> list[Donor]:
    fitting = []
    for donor in context.donors:
        try:
            donor.check_fits(deployment.unknown)
            fitting.append(donor)
        except SourceError:
            if deployment.exits:
                raise
            # A fine-tune often has more tokens than its base, which matters only here.
            context.warn(
                f"A donor's ends differ in shape, so it was not tried on {deployment.name}."
            )
    return fitting
