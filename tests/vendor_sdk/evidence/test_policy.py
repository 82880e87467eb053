import dataclasses
import json

import pytest

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.tee.hardware_policy import HARDWARE_KINDS, HardwarePolicy, Machine
from semiopen.vendor_sdk.evidence.appraisal import Appraisal
from semiopen.vendor_sdk.evidence.kinds import KINDS
from semiopen.vendor_sdk.evidence.policy import PolicyFailures, policy_failures
from semiopen.vendor_sdk.evidence.policy_input import HardwareOptions, build_policy
from support.fake_amd import CHIP_ID, MEASUREMENT

TCB = {"bootloader": 4, "tee": 1, "snp": 24, "microcode": 219}
TDX_MEASUREMENT = ":".join([MEASUREMENT] * 4)
GOOD = Appraisal("sev-snp", MEASUREMENT, "00" * 64, CHIP_ID, "Milan", TCB, TCB, vmpl=0)
STRICT = HardwarePolicy(measurements=[MEASUREMENT], chip_ids=[CHIP_ID], tcb_floors={"Milan": TCB})


def failed(policy=STRICT, **changes):
    failures = policy_failures(dataclasses.replace(GOOD, **changes), policy)
    return {group for group, reasons in dataclasses.asdict(failures).items() if reasons}


def snp_policy(tees=("sev-snp",), **options):
    return build_policy(tees, HardwareOptions(**{"measurements": [MEASUREMENT]} | options))


@pytest.fixture
def machine_file(tmp_path):
    def write(name="machine.json", **changes):
        fields = Machine(tee="sev-snp", product="Milan", chip_id=CHIP_ID, tcb=TCB).model_dump()
        (tmp_path / name).write_text(json.dumps(fields | changes, indent=2))
        return tmp_path / name

    return write


def test_the_policy_format_is_fixed():
    text = (
        f'{{"measurements":["{MEASUREMENT}"],"chip_ids":["{CHIP_ID}"],"tcb_floors":{{"Milan":'
        '{"bootloader":4,"tee":1,"snp":24,"microcode":219}},"vmpl":0,"tdx_statuses":["UpToDate"]}'
    ).encode()
    assert STRICT.to_bytes() == text
    assert HardwarePolicy.parse(text, "The policy") == STRICT


def test_each_fact_fails_in_its_own_group():
    assert policy_failures(GOOD, STRICT) == PolicyFailures([], [], [])
    assert failed(measurement="00" * 48) == {"measurement"}
    assert failed(chip_id="c2" * 64) == {"chip"}
    assert failed(vmpl=1) == {"tcb"}
    assert failed(product="Genoa") == {"tcb"}


def test_empty_lists_permit_any_chip_and_no_measurement():
    assert failed(HardwarePolicy(), chip_id="00" * 64, product="Genoa") == {"measurement"}


def test_a_masked_chip_id_matches_no_list():
    policy = STRICT.model_copy(update={"chip_ids": ["00" * 64]})
    assert failed(policy, chip_id="00" * 64) == {"chip"}


@pytest.mark.parametrize("tee", ["sev-snp", "tdx"])
def test_unknown_facts_never_pass(tee):
    assert all(dataclasses.astuple(policy_failures(Appraisal(tee), STRICT)))


@pytest.mark.parametrize("tee", ["simulated", "sgx"])
def test_an_unknown_kind_never_passes_whatever_its_facts(tee):
    (failure,) = policy_failures(dataclasses.replace(GOOD, tee=tee), STRICT).tcb
    assert f"kind {tee} proves nothing" in failure


def test_every_kind_that_a_licence_can_name_has_a_verifier():
    assert tuple(KINDS) == HARDWARE_KINDS


def test_a_floor_on_an_unknown_part_never_passes():
    assert failed(STRICT.model_copy(update={"tcb_floors": {"Milan": {"fmc": 0}}})) == {"tcb"}


@pytest.mark.parametrize("which", ["reported", "launch"])
@pytest.mark.parametrize("part", TCB)
def test_one_low_part_fails_however_high_the_others(which, part):
    tcb = dict.fromkeys(TCB, 255) | {part: TCB[part] - 1}
    (failure,) = policy_failures(dataclasses.replace(GOOD, **{f"{which}_tcb": tcb}), STRICT).tcb
    assert failure.startswith(f"The {which} TCB has {part}={TCB[part] - 1}")
    assert failed(**{f"{which}_tcb": tcb | {part: TCB[part]}}) == set()


def test_typed_values_are_normalised():
    assert snp_policy(
        ["sev-snp", "tdx"],
        measurements=[f" 0x{MEASUREMENT.upper()}\n", MEASUREMENT, TDX_MEASUREMENT],
        chip_ids=["AB" * 8, "cd" * 16],
        tcb_floors=["milan: SNP=0x18, microcode = 219", "Milan:snp=3,tee=1", "tdx:module=6"],
        vmpl=1,
        tdx_statuses=["swhardeningneeded"],
    ) == HardwarePolicy(
        measurements=[MEASUREMENT, TDX_MEASUREMENT],
        chip_ids=["ab" * 8 + "00" * 56, "cd" * 16],
        tcb_floors={"Milan": {"snp": 24, "microcode": 219, "tee": 1}, "TDX": {"module": 6}},
        vmpl=1,
        tdx_statuses=["UpToDate", "SWHardeningNeeded"],
    )


BOTH = {"tees": ["sev-snp", "tdx"], "measurements": [MEASUREMENT, TDX_MEASUREMENT]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tees": []}, "sev-snp or tdx only"),
        ({"tees": ["sev-snp", "simulated"]}, "sev-snp or tdx only"),
        ({"measurements": []}, "at least one measurement"),
        ({"tees": ["sev-snp", "tdx"]}, "tdx needs at least one measurement"),
        ({"tees": ["tdx"]}, "MRTD:RTMR0"),
        ({"measurements": [MEASUREMENT[1:]]}, "95 characters"),
        ({"chip_ids": ["ab" * 16]}, "not a chip id"),
        ({"chip_ids": ["00" * 64]}, "masked"),
        ({"tcb_floors": ["snp=24"]}, "names no product"),
        ({"tcb_floors": ["Rome:snp=24"]}, "Choose from Milan"),
        ({"tcb_floors": ["Milan:"]}, "0 to 255"),
        ({"tcb_floors": ["Milan:snp=256"]}, "0 to 255"),
        ({"tcb_floors": ["Milan:fmc=1"]}, "not a part of the Milan TCB"),
        ({"tcb_floors": ["Milan:snp=1,snp=2"]}, "twice"),
        ({"tcb_floors": ["TDX:module=1"]}, "does not permit"),
        ({"vmpl": 4}, "VMPL"),
        ({"tdx_statuses": ["OutOfDate"]}, "does not permit"),
        ({"machines": ["absent.json"]}, "absent.json"),
        (BOTH | {"tdx_statuses": ["Revoked"]}, "not a TDX status"),
        (BOTH | {"chip_ids": [CHIP_ID]}, "none for tdx"),
        (BOTH | {"tcb_floors": ["Milan:snp=24"]}, "none for tdx"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(SemiOpenError, match=cause):
        snp_policy(**options)


def test_an_old_policy_gives_what_is_left_out(machine_file):
    old = snp_policy(
        **BOTH,
        chip_ids=["c2" * 64, "cd" * 16],
        tcb_floors=["Milan:snp=20,tee=1", "TDX:module=6"],
        vmpl=1,
        tdx_statuses=["OutOfDate"],
    )
    assert build_policy(BOTH["tees"], HardwareOptions(), old) == old
    old = snp_policy(chip_ids=["c2" * 64], tcb_floors=["Genoa:snp=23"])
    new = build_policy(["sev-snp"], HardwareOptions(machines=[machine_file()]), old)
    assert (new.chip_ids, new.tcb_floors) == ([CHIP_ID], {"Milan": TCB, "Genoa": {"snp": 23}})


@pytest.mark.parametrize(
    ("old", "cause"),
    [
        ({"measurements": [MEASUREMENT]}, "not a measurement for tdx"),
        ({"chip_ids": [CHIP_ID]}, "not a chip id for tdx"),
        ({"vmpl": 1}, "A VMPL is for sev-snp"),
        ({"tcb_floors": {"Milan": TCB}}, "floor of Milan is for sev-snp"),
        ({"tcb_floors": {"TDX": {"snp": 1}}}, "not a part of the TDX TCB"),
        ({"tcb_floors": {"Venice": {"snp": 1}}}, "not a product"),
    ],
)
def test_a_carried_term_must_suit_the_new_kinds(old, cause):
    like = HardwarePolicy(**{"measurements": [TDX_MEASUREMENT]} | old)
    with pytest.raises(SemiOpenError, match=cause):
        build_policy(["tdx"], HardwareOptions(), like)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_machine_file_adds_its_chip_and_floor(machine_file, encoding):
    path = machine_file()
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert snp_policy(machines=[path]) == STRICT


def test_the_floor_admits_every_machine(machine_file):
    other = machine_file("other", chip_id="c2" * 64, tcb=TCB | {"snp": 30, "microcode": 200})
    policy = snp_policy(machines=[machine_file(), other])
    assert policy.chip_ids == [CHIP_ID, "c2" * 64]
    assert policy.tcb_floors == {"Milan": TCB | {"microcode": 200}}


def test_a_machine_file_cannot_lower_the_vendors_floor(machine_file):
    with pytest.warns(SemiOpenWarning, match="will be refused.*snp=24, below the floor of 27"):
        policy = snp_policy(machines=[machine_file()], tcb_floors=["Milan:snp=27,tee=0"])
    assert policy.tcb_floors == {"Milan": TCB | {"snp": 27}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"measurement": MEASUREMENT}, "measurement"),
        ({"chip_id": "00" * 64}, "hides its chip id"),
        ({"chip_id": "ab" * 16}, "128 digits"),
        ({"product": "TDX"}, "not a known sev-snp product"),
        ({"tcb": {}}, "must hold.*unedited"),
        ({"format_version": 3}, "Upgrade"),
    ],
)
def test_a_bad_machine_file_is_refused(machine_file, changes, cause):
    with pytest.raises(SemiOpenError, match=cause):
        snp_policy(machines=[machine_file(**changes)])
