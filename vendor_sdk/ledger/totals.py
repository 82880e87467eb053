"""Adding up what each licence has used, holds and has lost."""

from collections.abc import Sequence

import sqlalchemy as sql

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
        each.used + unreported,
        each.used,
        sql.case((has_ended, 0), else_=unreported),
        sql.case((sql.and_(has_ended, _within(each.ends_at, start, end)), unreported), else_=0),
    )
    query = sql.select(each.license_id, *map(sql.func.sum, columns)).group_by(each.license_id)
    if len(states) == 1:
        query = query.where(each.license_id == states[0].terms.license_id)
    sums = {license_id: [*map(int, rest)] for license_id, *rest in database.execute(query)}
    in_period = None if start is None and end is None else _used_in(database, start, end)
    found = []
    for state in states:
        terms = state.terms
        spent, used, leased, lost = sums.get(terms.license_id, [0] * 4)
        if spent != state.spent:
            raise DamageError(f"the enclaves of licence {terms.license_id} do not add up")
        found.append(
            LicenseUsage(
                license_id=terms.license_id,
                customer=terms.customer,
                name=terms.name,
                version=terms.version,
                status=state.status(now),
                tokens=None if terms.is_unlimited else terms.tokens,
                used_tokens=used if in_period is None else in_period.get(terms.license_id, 0),
                leased_tokens=leased,
                lost_tokens=lost,
                tokens_left=None if terms.is_unlimited else state.tokens_left,
            )
        )
    return found


def _used_in(database: sql.Connection, start: int | None, end: int | None) -> dict[str, int]:
    each = reports.c
    before = sql.func.lag(each.used).over(
        partition_by=(each.license_id, each.enclave),
        order_by=(each.is_statement, each.reported_at, each.used),
    )
    growth = (each.used - sql.func.coalesce(before, 0)).label("growth")
    steps = sql.select(each.license_id, each.reported_at, growth).subquery().c
    query = sql.select(steps.license_id, sql.func.sum(steps.growth)).group_by(steps.license_id)
    rows = database.execute(query.where(_within(steps.reported_at, start, end)))
    return {license_id: int(used) for license_id, used in rows}


def _within(
    time: sql.ColumnElement[int], start: int | None, end: int | None
) -> sql.ColumnElement[bool]:
    return sql.and_(
        sql.true() if start is None else time >= start, sql.true() if end is None else time < end
    )
