"""Adding up what each licence has used, holds and has lost."""

import warnings
from collections.abc import Sequence

import sqlalchemy as sql

from semiopen.formats.errors import SemiOpenWarning
from semiopen.vendor_sdk.ledger.records import LicenseState, LicenseUsage
from semiopen.vendor_sdk.ledger.schema import enclaves, reports
from semiopen.vendor_sdk.ledger.states import DamageError


def add_up(
    database: sql.Connection,
    states: Sequence[LicenseState],
    now: int,
    start: int | None,
    end: int | None,
) -> list[LicenseUsage]:
    """Use is dated when it is reported, and a loss when its lease ends. `end` is left out."""
    each = enclaves.c
    unreported = sql.case((each.returned.is_(None), each.granted - each.used), else_=0)
    has_ended = each.ends_at <= now
    columns = (
        # Use outside its bounds then spoils the sum, and so shows.
        sql.case((each.used.between(0, each.granted), each.used + unreported), else_=-1),
        each.used,
        sql.case((has_ended, 0), else_=unreported),
        sql.case((sql.and_(has_ended, _within(each.ends_at, start, end)), unreported), else_=0),
    )
    query = sql.select(each.license_id, *map(sql.func.sum, columns)).group_by(each.license_id)
    if len(states) == 1:
        query = query.where(each.license_id == states[0].terms.license_id)
    sums = {license_id: [*map(int, rest)] for license_id, *rest in database.execute(query)}
    has_period = start is not None or end is not None
    dated = _dated_use(database, start, end) if has_period else {}
    found = []
    for state in states:
        terms = state.terms
        spent, used, leased, lost = sums.get(terms.license_id, [0] * 4)
        if spent != state.spent:
            raise DamageError(f"the enclaves of licence {terms.license_id} do not add up")
        used_within, used_ever = dated.get(terms.license_id, (0, 0)) if has_period else (used, used)
        if used_ever != used:
            warnings.warn(
                f"Licence {terms.license_id} has used {used:,} tokens in all, but its dated "
                f"reports add up to {used_ever:,}. Its figure for a period may be wrong.",
                SemiOpenWarning,
                stacklevel=2,
            )
        found.append(
            LicenseUsage(
                license_id=terms.license_id,
                customer=terms.customer,
                name=terms.name,
                version=terms.version,
                status=state.status(now),
                tokens=None if terms.is_unlimited else terms.tokens,
                used_tokens=used_within,
                leased_tokens=leased,
                lost_tokens=lost,
                tokens_left=None if terms.is_unlimited else state.tokens_left,
            )
        )
    return found


def _dated_use(
    database: sql.Connection, start: int | None, end: int | None
) -> dict[str, tuple[int, int]]:
    """What each licence's reports add up to within the period, and in all."""
    each = reports.c
    before = sql.func.lag(each.used).over(
        partition_by=(each.license_id, each.enclave),
        order_by=(each.is_statement, each.reported_at, each.used),
    )
    growth = (each.used - sql.func.coalesce(before, 0)).label("growth")
    steps = sql.select(each.license_id, each.reported_at, growth).subquery().c
    within = sql.case((_within(steps.reported_at, start, end), steps.growth), else_=0)
    query = sql.select(steps.license_id, sql.func.sum(within), sql.func.sum(steps.growth))
    rows = database.execute(query.group_by(steps.license_id))
    return {license_id: (int(some), int(ever)) for license_id, some, ever in rows}


def _within(
    time: sql.ColumnElement[int], start: int | None, end: int | None
) -> sql.ColumnElement[bool]:
    return sql.and_(
        sql.true() if start is None else time >= start, sql.true() if end is None else time < end
    )
