"""From what a vendor types for `license issue` to a hardware policy."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath
from semiopen.formats.image.description import Image
from semiopen.formats.tee.hardware_policy import (
    CHIP_ID_DIGITS,
    PRODUCT_KINDS,
    SEV_SNP,
    TDX,
    UP_TO_DATE,
    HardwarePolicy,
    is_masked,
)
from semiopen.vendor_sdk.evidence.customer_files import SentMachine, read_machine
from semiopen.vendor_sdk.evidence.floor_choice import choose_floors, raise_floors
from semiopen.vendor_sdk.evidence.floors import FLOOR_HINT, floors_of, parse_floors, policy_fields
from semiopen.vendor_sdk.evidence.images import list_measurements, mismatch
from semiopen.vendor_sdk.evidence.kinds import KINDS
from semiopen.vendor_sdk.evidence.typed_values import choose, plain_hex, quoted, require_kind

# Intel's one other status, Revoked, can never be permitted.
_TDX_STATUSES = (
    UP_TO_DATE,
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "TDRelaunchAdvised",
    "TDRelaunchAdvisedConfigurationNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
)


@dataclass(frozen=True)
class HardwareOptions:
    """What the vendor gave. None, or empty, is left to an old policy or the default."""

    measurements: Sequence[str] = ()
    chip_ids: Sequence[str] = ()
    tcb_floors: Sequence[str] = ()
    machines: Sequence[StrPath] = ()
    vmpl: int | None = None
    tdx_statuses: Sequence[str] = ()
    images: Sequence[Image] = ()  # From `measure_image`.
    rtmr0s: Sequence[str] = ()
    strict: bool | None = None
    allow_milan: bool = False
    forbid_smt: bool | None = None

    @property
    def sets_a_term(self) -> bool:
        return any(vars(self)[name] for name in self.__dataclass_fields__)

    @cached_property
    def sent_machines(self) -> list[SentMachine]:
        return [read_machine(path) for path in self.machines]

    def image_kinds(self) -> list[str]:
        """The kinds of TEE that a licence for the images has, if the vendor names none."""
        kinds = {sent.machine.tee for sent in self.sent_machines}
        for chip in map(plain_hex, self.chip_ids):
            kinds |= {name for name, kind in KINDS.items() if kind.parse_chip_id(chip)}
        # A list of chips shuts out every other kind.
        return sorted(kinds) or ([SEV_SNP, TDX] if self.rtmr0s else [SEV_SNP])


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
    statuses = options.tdx_statuses or [s for s in old.tdx_statuses if s != UP_TO_DATE]
    forbids_smt = old.forbids_smt if options.forbid_smt is None else bool(options.forbid_smt)
    for is_given, tee, what in (
        (vmpl, SEV_SNP, "A VMPL"),
        (forbids_smt, SEV_SNP, "--forbid-smt"),
        (options.allow_milan, SEV_SNP, "--allow-milan"),
        (statuses, TDX, "A TDX status"),
        (options.rtmr0s, TDX, "An RTMR 0"),
    ):
        if is_given:
            require_kind(tee, tees, what)
    for sent in options.sent_machines:
        _require_usable(sent, tees)
    machines = [sent.machine for sent in options.sent_machines]
    chip_ids = options.chip_ids or ([] if machines else old.chip_ids)
    chips = [_parse_chip_id(text, tees) for text in chip_ids] + [m.chip_id for m in machines]
    statuses = [choose(text, _TDX_STATUSES, "TDX status to permit") for text in statuses]
    measurements = _choose_measurements(tees, options, old)
    floors = choose_floors(
        tees,
        floors_of(old),
        parse_floors(options.tcb_floors, tees),
        machines,
        strict=_is_strict(options),
        allow_milan=options.allow_milan,
    )
    policy = HardwarePolicy(
        measurements=_unique(measurements),
        chip_ids=_unique(chips),
        vmpl=vmpl,
        tdx_statuses=_unique([UP_TO_DATE, *statuses]),
        forbids_smt=forbids_smt,
        **policy_fields(floors),
    )
    for tee in tees:
        _require_passable(tee, policy)
    for sent in options.sent_machines:
        _warn_if_refused(sent, policy, options.images)
    return policy


def tighten_policy(
    tees: Sequence[str], policy: HardwarePolicy, tcb_floors: Sequence[str]
) -> HardwarePolicy:
    floors = raise_floors(floors_of(policy), parse_floors(tcb_floors, tees))
    raised = HardwarePolicy(**dict(policy) | policy_fields(floors))
    for tee in tees:
        _require_passable(tee, raised)
    return raised


def _is_strict(options: HardwareOptions) -> bool | None:
    if options.allow_milan and options.strict is False:
        raise SemiOpenError(
            "--allow-milan adds to the strict policy, and --no-strict turns that off.",
            "Without it, Milan passes unless the floors name only other products.",
        )
    return options.allow_milan or options.strict


def _choose_measurements(
    tees: Sequence[str], options: HardwareOptions, old: HardwarePolicy
) -> list[str]:
    if options.rtmr0s and not options.images:
        raise SemiOpenError("An RTMR 0 completes the measurement of an image.", "Give --image too.")
    given = [
        measurement
        for image in options.images
        for measurement in list_measurements(image, tees, options.rtmr0s, old.measurements)
    ]
    texts = [*given, *options.measurements] or old.measurements
    return [_parse_measurement(text, tees) for text in texts]


def _require_passable(tee: str, policy: HardwarePolicy) -> None:
    if not any(map(KINDS[tee].is_measurement, policy.measurements)):
        raise SemiOpenError(
            f"A licence for {tee} needs at least one measurement of your enclave image.",
            f"Give --image, or --measurement as {KINDS[tee].measurement_form}. "
            "It never comes from a customer's file.",
        )
    if policy.chip_ids and all(len(chip) != CHIP_ID_DIGITS[tee] for chip in policy.chip_ids):
        raise SemiOpenError(
            f"The licence lists chips, but none for {tee}, so every such machine would be refused."
        )
    if policy.tcb_floors and all(PRODUCT_KINDS[product] != tee for product in policy.tcb_floors):
        raise SemiOpenError(
            f"The licence sets TCB floors, but none for {tee}, so every such machine would be "
            "refused.",
            FLOOR_HINT,
        )


def _parse_measurement(text: str, tees: Sequence[str]) -> str:
    value = ":".join(plain_hex(part) for part in text.split(":"))
    if not any(KINDS[tee].is_measurement(value) for tee in tees):
        raise SemiOpenError(
            f"{quoted(text)} is not a measurement for {' or '.join(tees)}.",
            " ".join(f"For {tee}, give {KINDS[tee].measurement_form}." for tee in tees),
        )
    for number, register in enumerate(value.split(":")[2:], start=1):
        if not register.strip("0"):
            raise SemiOpenError(
                f"RTMR {number} is zero in the measurement {quoted(text)}, so it does not cover "
                f"the {'kernel' if number == 1 else 'initrd or command line'}, and other code "
                "could match it.",
                "Boot Linux 6.9 or later directly, with no virtual TPM, as `semiopen enclave "
                "launch` does.",
            )
    return value


def _parse_chip_id(text: str, tees: Sequence[str]) -> str:
    value = next(filter(None, (KINDS[tee].parse_chip_id(plain_hex(text)) for tee in tees)), None)
    if value is None:
        raise SemiOpenError(
            f"{quoted(text)} is not a chip id for {' or '.join(tees)}.",
            " ".join(f"For {tee}, give {CHIP_ID_DIGITS[tee]} hex digits." for tee in tees),
        )
    if is_masked(value):
        raise SemiOpenError("A chip id of zeros is a masked one, and identifies no chip.")
    return value


def _require_usable(sent: SentMachine, tees: Sequence[str]) -> None:
    machine, what = sent.machine, f"The machine file {sent.path}"
    require_kind(machine.tee, tees, what)
    if is_masked(machine.chip_id):
        floor = ",".join(f"{part}={level}" for part, level in machine.tcb.items())
        raise SemiOpenError(
            f"{what} comes from a host that hides its chip id, so no licence can be tied to it.",
            f"To permit any chip, leave the file out. Its TCB is {machine.product}:{floor}.",
        )


def _warn_if_refused(sent: SentMachine, policy: HardwarePolicy, images: Sequence[Image]) -> None:
    machine, measurement = sent.machine, sent.unverified_measurement
    what = f"The machine in {sent.path}"
    notes = []
    if machine.tee == SEV_SNP and machine.platform_bits is None:  # A file from release 0.1.0.
        known = HardwarePolicy(tcb_floors=policy.tcb_floors)
        failures = machine.firmware_failures(known)
        if machine.firmware_failures(policy) + machine.platform_failures(policy) != failures:
            notes.append(
                f"{sent.path} is from an earlier release, and does not show the variant and bits "
                "that the licence asks for. `semiopen enclave probe` writes a new one."
            )
    else:
        failures = machine.firmware_failures(policy) + machine.platform_failures(policy)
    if failures:
        notes.append(f"{what} will be refused as it is now. {' '.join(failures)}")
    if measurement and measurement not in policy.measurements:
        why = mismatch(images, machine.tee, measurement)
        reasons = [why] if why else policy.measurement_failures(measurement)
        notes.append(f"{what} booted something that the licence would refuse. {reasons[0]}")
    for note in notes:
        warnings.warn(note, SemiOpenWarning, stacklevel=2)


def _unique(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))
