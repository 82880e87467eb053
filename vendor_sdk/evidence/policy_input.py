"""From what a vendor types for `license issue` to a hardware policy."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from semiopen.formats.errors import FormatError, SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath
from semiopen.formats.tee.hardware_policy import (
    CHIP_ID_DIGITS,
    PRODUCT_KINDS,
    SEV_SNP,
    TCB_LAYOUTS,
    TDX,
    UP_TO_DATE,
    HardwarePolicy,
    Machine,
    is_masked,
)
from semiopen.formats.text import read_carried
from semiopen.vendor_sdk.evidence.kinds import KINDS

_MAX_MACHINE_BYTES = 64 << 10
# Intel's one other status, Revoked, can never be permitted.
_TDX_STATUSES = (
    UP_TO_DATE,
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
)
_FLOOR_HINT = "Write a floor such as Milan:snp=24,microcode=219 or TDX:module=6."


@dataclass(frozen=True)
class HardwareOptions:
    """What the vendor gave. None, or empty, is left to an old policy or the default."""

    measurements: Sequence[str] = ()
    chip_ids: Sequence[str] = ()
    tcb_floors: Sequence[str] = ()
    machines: Sequence[StrPath] = ()
    vmpl: int | None = None
    tdx_statuses: Sequence[str] = ()

    @property
    def sets_a_term(self) -> bool:
        lists = self.measurements, self.chip_ids, self.tcb_floors, self.machines, self.tdx_statuses
        return any(lists) or bool(self.vmpl)


def build_policy(
    tees: Sequence[str], options: HardwareOptions, like: HardwarePolicy | None = None
) -> HardwarePolicy:
    """Refuses a value that would have no effect, or leave a listed TEE kind unable to pass.

    That holds for what is carried over from `like` too, since its kinds may have been others.
    """
    if not tees or not set(tees) <= KINDS.keys():
        raise SemiOpenError(f"A hardware policy is for {' or '.join(KINDS)} only.")
    old = like or HardwarePolicy()
    vmpl = old.vmpl if options.vmpl is None else options.vmpl
    if type(vmpl) is not int or not 0 <= vmpl <= 3:
        raise SemiOpenError(f"The VMPL is 0, 1, 2 or 3, not {vmpl}.")
    if vmpl:
        _require_kind(SEV_SNP, tees, "A VMPL")
    if statuses := options.tdx_statuses or [s for s in old.tdx_statuses if s != UP_TO_DATE]:
        _require_kind(TDX, tees, "A TDX status")
    machines = [_read_machine(path, tees) for path in options.machines]
    chip_ids = options.chip_ids or ([] if machines else old.chip_ids)
    chips = [_parse_chip_id(text, tees) for text in chip_ids] + [m.chip_id for m in machines]
    statuses = [_choose(text, _TDX_STATUSES, "TDX status to permit") for text in statuses]
    measurements = [_parse_measurement(m, tees) for m in options.measurements or old.measurements]
    floors = [_parse_floor(text, tees) for text in options.tcb_floors] or [
        _checked_floor(product, tcb.items(), tees) for product, tcb in old.tcb_floors.items()
    ]
    policy = HardwarePolicy(
        measurements=_unique(measurements),
        chip_ids=_unique(chips),
        tcb_floors=_merge_floors(floors, machines),
        vmpl=vmpl,
        tdx_statuses=_unique([UP_TO_DATE, *statuses]),
    )
    for tee in tees:
        _require_passable(tee, policy)
    return policy


def _require_passable(tee: str, policy: HardwarePolicy) -> None:
    if not any(map(KINDS[tee].is_measurement, policy.measurements)):
        raise SemiOpenError(
            f"A licence for {tee} needs at least one measurement of your enclave image.",
            f"Give it as {KINDS[tee].measurement_form}. It never comes from a machine file.",
        )
    if policy.chip_ids and all(len(chip) != CHIP_ID_DIGITS[tee] for chip in policy.chip_ids):
        raise SemiOpenError(
            f"The licence lists chips, but none for {tee}, so every such machine would be refused."
        )
    if policy.tcb_floors and all(PRODUCT_KINDS[product] != tee for product in policy.tcb_floors):
        raise SemiOpenError(
            f"The licence sets TCB floors, but none for {tee}, so every such machine would be "
            "refused.",
            _FLOOR_HINT,
        )


def _require_kind(tee: str, tees: Sequence[str], what: str) -> None:
    if tee not in tees:
        raise SemiOpenError(f"{what} is for {tee}, which the licence does not permit.")


def _parse_measurement(text: str, tees: Sequence[str]) -> str:
    value = ":".join(_plain_hex(part) for part in text.split(":"))
    if not any(KINDS[tee].is_measurement(value) for tee in tees):
        raise SemiOpenError(
            f"{_quoted(text)} is not a measurement for {' or '.join(tees)}.",
            " ".join(f"For {tee}, give {KINDS[tee].measurement_form}." for tee in tees),
        )
    return value


def _parse_chip_id(text: str, tees: Sequence[str]) -> str:
    value = next(filter(None, (KINDS[tee].parse_chip_id(_plain_hex(text)) for tee in tees)), None)
    if value is None:
        raise SemiOpenError(
            f"{_quoted(text)} is not a chip id for {' or '.join(tees)}.",
            " ".join(f"For {tee}, give {CHIP_ID_DIGITS[tee]} hex digits." for tee in tees),
        )
    if is_masked(value):
        raise SemiOpenError("A chip id of zeros is a masked one, and identifies no chip.")
    return value


def _parse_floor(text: str, tees: Sequence[str]) -> tuple[str, dict[str, int]]:
    name, colon, settings = text.partition(":")
    if not colon:
        raise SemiOpenError(f"The TCB floor {_quoted(text)} names no product.", _FLOOR_HINT)
    return _checked_floor(name, map(_parse_level, settings.lower().split(",")), tees)


def _parse_level(setting: str) -> tuple[str, int]:
    found = re.fullmatch(r"\s*(\w+)\s*=\s*(?:0x([0-9a-f]{1,2})|([0-9]{1,3}))\s*", setting)
    if found is None or (level := int(found[2], 16) if found[2] else int(found[3])) > 255:
        raise SemiOpenError(
            f"{_quoted(setting)} is not a TCB part with a level from 0 to 255.", _FLOOR_HINT
        )
    return found[1], level


def _checked_floor(
    name: str, levels: Iterable[tuple[str, int]], tees: Sequence[str]
) -> tuple[str, dict[str, int]]:
    product = _choose(name, PRODUCT_KINDS, "product")
    _require_kind(PRODUCT_KINDS[product], tees, f"The TCB floor of {product}")
    floor: dict[str, int] = {}
    for given, level in levels:
        part = _choose(given, TCB_LAYOUTS[product], f"part of the {product} TCB")
        if part in floor:
            raise SemiOpenError(f"The TCB floor of {product} gives {part} twice.")
        floor[part] = level
    return product, floor


def _merge_floors(
    typed: Sequence[tuple[str, dict[str, int]]], machines: Sequence[Machine]
) -> dict[str, dict[str, int]]:
    """Low enough for every machine, except that no customer's file lowers the vendor's floor."""
    floors: dict[str, dict[str, int]] = {}
    for machine in machines:
        lowest = floors.get(machine.product, machine.tcb)
        floors[machine.product] = {
            part: min(machine.tcb[part], lowest[part]) for part in TCB_LAYOUTS[machine.product]
        }
    for product, floor in typed:
        merged = floors.setdefault(product, {})
        merged.update({part: max(level, merged.get(part, 0)) for part, level in floor.items()})
    for machine in machines:
        if low := [p for p, level in machine.tcb.items() if level < floors[machine.product][p]]:
            warnings.warn(
                f"The machine with chip {machine.chip_id[:16]} is below the TCB floor in "
                f"{', '.join(low)}, and will be refused until its firmware is updated.",
                SemiOpenWarning,
                stacklevel=3,
            )
    return floors


def _read_machine(path: StrPath, tees: Sequence[str]) -> Machine:
    what = f"The machine file {path}"
    try:
        machine = Machine.parse(read_carried(path, _MAX_MACHINE_BYTES, "The machine file"), what)
    except FormatError as error:
        hint = error.hint or "Ask for the file as `semiopen evidence collect` wrote it, unedited."
        raise type(error)(error.message, hint) from None
    _require_kind(machine.tee, tees, what)
    if is_masked(machine.chip_id):
        floor = ",".join(f"{part}={level}" for part, level in machine.tcb.items())
        raise SemiOpenError(
            f"{what} comes from a host that hides its chip id, so no licence can be tied to it.",
            f"To permit any chip, leave the file out. Its TCB is {machine.product}:{floor}.",
        )
    return machine


def _choose(text: str, names: Iterable[str], what: str) -> str:
    by_lower_case = {name.lower(): name for name in names}
    if text.strip().lower() not in by_lower_case:
        raise SemiOpenError(
            f"{_quoted(text)} is not a {what}.", f"Choose from {', '.join(by_lower_case.values())}."
        )
    return by_lower_case[text.strip().lower()]


def _plain_hex(text: str) -> str:
    return "".join(text.lower().split()).removeprefix("0x")


def _quoted(text: str) -> str:
    return repr(text) if len(text) <= 40 else f"{text[:24]!r}... ({len(text)} characters)"


def _unique(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))
