"""The strict policy, against real reports and against reports that meet it."""

import dataclasses
import functools
import warnings

import pytest

from semiopen.formats.errors import FormatError, SemiOpenError, SemiOpenWarning
from semiopen.formats.licensing.key_release import Evidence
from semiopen.formats.tee.hardware_policy import HardwarePolicy, Machine
from semiopen.runtime.enclave.attestation.machine import describe_report
from semiopen.vendor_sdk.evidence.from_file import verify_evidence
from semiopen.vendor_sdk.evidence.policy import policy_failures
from semiopen.vendor_sdk.evidence.policy_input import HardwareOptions, build_policy
from semiopen.vendor_sdk.evidence.strict import cautions
from support.fake_amd import CHIP_ID, CURRENT, MEASUREMENT, FakeAmd

NOW = 1_780_272_000
TDX_MEASUREMENT = ":".join([MEASUREMENT] * 4)
MILAN_X, GENOA_X, BERGAMO = (0x19, 0x01, 2), (0x19, 0x11, 2), (0x19, 0xA0, 2)

_amd_of = functools.cache(FakeAmd)


def policy(like=None, tees=("sev-snp",), **options):
    listed = [{"sev-snp": MEASUREMENT, "tdx": TDX_MEASUREMENT}[tee] for tee in tees]
    return build_policy(tees, HardwareOptions(**{"measurements": listed} | options), like)


def strict(like=None, **options):
    return policy(like, strict=True, **options)


@pytest.fixture
def failures(verifier, monkeypatch):
    """Of a current machine but for `fields`, in the vendor's verdict and in the machine's own."""

    def judge(policy, product="Genoa", **fields):
        evidence = _amd_of(product).trust(monkeypatch).evidence(**CURRENT[product] | fields)
        appraisal = verifier.appraise(evidence, NOW)
        assert appraisal.failures == []
        found = policy_failures(appraisal, policy).tcb
        machine = describe_report(evidence, product).machine
        assert bool(machine.firmware_failures(policy) + machine.platform_failures(policy)) == bool(
            found
        )
        return " ".join(found)

    return judge


@pytest.fixture
def machine_file(tmp_path):
    def write(product="Genoa", **fields):
        evidence = _amd_of(product).evidence(**CURRENT[product] | fields)
        path = tmp_path / f"machine-{len([*tmp_path.iterdir()])}.json"
        path.write_bytes(describe_report(evidence).machine.to_bytes())
        return path

    return write


@pytest.mark.parametrize(
    ("name", "facts", "causes"),
    [
        (
            "milan-v2",
            (None, None, [0]),
            ["version 5", "platform_info lacks bit 5", "unknown variant", "snp=8, below"],
        ),
        (
            "genoa-v3",
            ("00a10f11", None, [0, 1, 2, 5]),
            ["version 5", "snp=23, below the floor of 28", "microcode=84, below the floor of 86"],
        ),
        (
            "turin-v5",
            ("00b00f21", [0, 1, 2, 3, 4, 5], [0, 2, 5, 6]),
            ["snp=4, below the floor of 5"],
        ),
    ],
)
def test_each_real_report_is_too_old_for_just_these_causes(sample, name, facts, causes):
    real = sample(f"snp/{name}")
    listed = strict(measurements=[real.expected["measurement"]], allow_milan=True)
    found = verify_evidence(real.file, **real.options, policy=listed)
    assert (found.variant, found.mitigation_bits, found.platform_bits) == facts
    assert found.launch_mitigation_bits == found.mitigation_bits
    assert all(cause in each for cause, each in zip(causes, found.failures, strict=True))


def test_the_real_turin_has_the_bits_and_passes_a_lower_floor(sample):
    real = sample("snp/turin-v5")

    def refused(floor, **more):
        listed = strict(measurements=[real.expected["measurement"]], tcb_floors=[floor], **more)
        return " ".join(verify_evidence(real.file, **real.options, policy=listed).failures)

    assert refused("Turin:snp=4") == refused("Turin:snp=4,mitigations=0x3f,platform=0x64") == ""
    assert "vector lacks bits 6, 63" in refused("Turin:snp=4,mitigations=0x8000000000000041")
    assert "platform_info lacks bit 4" in refused("Turin:snp=4,platform=0x30")
    assert "forbids SMT" in refused("Turin:snp=4", forbid_smt=True)


@pytest.mark.parametrize(
    ("product", "snp", "bit"), [("Milan", 29, 1), ("Genoa", 28, 1), ("Turin", 5, 0)]
)
def test_each_level_and_bit_is_needed_at_launch_and_now(failures, product, snp, bit):
    judge = functools.partial(failures, strict(allow_milan=True), product)
    assert judge(tcb={"snp": snp, "microcode": 222}, mitigations=1 << bit) == ""
    current, low = CURRENT[product]["tcb"], {"snp": snp - 1, "microcode": 222}
    assert f"reported TCB has snp={snp - 1}" in judge(tcb=low, launch_tcb=current)
    assert f"launch TCB has snp={snp - 1}" in judge(launch_tcb=low)
    others = 0xFF ^ 1 << bit
    assert judge(launch_mitigations=others) == f"The launch mitigation vector lacks bit {bit}."
    lost = judge(mitigations=others, launch_mitigations=0xFF)
    assert lost == f"The current mitigation vector lacks bit {bit}."
    assert "only a report of version 5" in judge(version=4)  # Though it holds the same bytes.
    assert "platform_info lacks bit 5" in judge(platform_info=0xDF)


@pytest.mark.parametrize("product", ["Genoa", "Turin"])
def test_a_report_of_version_6_is_judged_as_one_of_version_5(failures, product):
    assert failures(strict(), product, version=6) == ""
    assert "launch mitigation" in failures(strict(), product, version=6, launch_mitigations=0)


def test_smt_passes_unless_it_is_forbidden(failures):
    assert failures(strict(), platform_info=0x21) == ""
    assert "forbids SMT" in failures(policy(forbid_smt=True), platform_info=0x21)
    assert failures(policy(forbid_smt=True), platform_info=0x20) == ""
    assert policy(policy(forbid_smt=True)).forbids_smt
    assert not policy(policy(forbid_smt=True), forbid_smt=False).forbids_smt


@pytest.mark.parametrize(
    ("product", "cpu", "level"),
    [
        ("Milan", (0x19, 0x01, 1), 222),
        ("Milan", MILAN_X, 71),
        ("Genoa", (0x19, 0x11, 1), 86),
        ("Genoa", GENOA_X, 81),
        ("Genoa", BERGAMO, 27),
        ("Turin", (0x1A, 0x02, 1), 81),
        ("Turin", (0x1A, 0x11, 0), 78),
    ],
)
def test_each_variant_has_its_own_microcode_floor(failures, product, cpu, level):
    judge = functools.partial(failures, strict(allow_milan=True), product, cpu=cpu)
    assert judge(tcb={"snp": 29, "microcode": level}) == ""
    assert f"below the floor of {level}." in judge(tcb={"snp": 29, "microcode": level - 1})


def test_an_unknown_variant_passes_only_once_the_vendor_names_it(failures, machine_file):
    cpu = (0x19, 0x11, 3)
    assert "none for Genoa/00a10f13" in failures(strict(), cpu=cpu)
    with pytest.warns(SemiOpenWarning, match="will be refused.*none for Genoa/00a10f13"):
        assert failures(strict(machines=[machine_file(cpu=cpu)]), cpu=cpu)
    assert failures(strict(tcb_floors=["genoa/0xA10F13:microcode=1"]), cpu=cpu) == ""


def test_a_low_scale_does_not_lower_the_floor_of_another_machine(failures, machine_file):
    bergamo = {"cpu": BERGAMO, "tcb": {"snp": 28, "microcode": 30}}
    machines = [machine_file(tcb={"snp": 28, "microcode": 90}), machine_file(**bergamo)]
    both = strict(machines=machines)
    assert failures(both, **bergamo) == ""
    assert "below the floor of 90" in failures(both, tcb={"snp": 28, "microcode": 89})
    with pytest.warns(SemiOpenWarning, match="microcode levels on different scales"):
        plain = policy(machines=machines)
    assert (plain.tcb_floors["Genoa"]["microcode"], plain.variant_floors) == (30, {})


@pytest.mark.parametrize(
    ("tee", "floor", "advice"),
    [("sev-snp", "Genoa:microcode=86", "Genoa/00a10f11:"), ("tdx", "TDX:module=6", "TDX/1:")],
)
def test_a_scaled_part_that_is_typed_for_a_whole_product_draws_advice(tee, floor, advice):
    with pytest.warns(SemiOpenWarning, match=f"every variant.*{advice}"):
        policy(tees=[tee], tcb_floors=[floor])


def test_the_tdx_modules_level_counts_apart_for_each_major_version(sample):
    real = sample("tdx/v4-uptodate")  # Level 6 of major version 1.
    found = verify_evidence(real.file, **real.options)

    def refused(policy, major, module):
        tcb = found.reported_tcb | {"major": major, "module": module}
        other = dataclasses.replace(found, reported_tcb=tcb, launch_tcb=tcb, variant=str(major))
        return " ".join(policy_failures(other, policy).tcb)

    own = strict(tees=["tdx"], measurements=[found.measurement], machines=[real.file])
    assert (found.variant, own.variant_floors) == ("1", {"TDX": {"1": {"module": 6}}})
    both = policy(own, ["tdx"], tcb_floors=["TDX/3:module=3"])
    assert refused(both, 1, 6) == refused(both, 3, 3) == ""
    assert "below the floor of 6" in refused(both, 1, 5)
    assert "below the floor of 3" in refused(both, 3, 2)
    assert "none for TDX/2" in refused(both, 2, 9)
    assert refused(strict(tees=["tdx"]), 2, 0) == ""  # With no floor, Intel's rating alone decides.


def test_milan_passes_only_when_the_vendor_asks(failures, machine_file):
    assert "no TCB floor for Milan" in failures(strict(), "Milan")
    for asked in ({"allow_milan": True}, {"tcb_floors": ["Milan:tee=1"]}):
        assert failures(strict(**asked), "Milan") == failures(strict(**asked), "Genoa") == ""
        assert failures(strict(strict(**asked)), "Milan") == ""
        assert "version 5" in failures(strict(**asked), "Milan", version=3)
    for options in ({"strict": True}, {"like": strict()}):
        with pytest.raises(SemiOpenError, match=r"is a Milan.*--allow-milan"):
            policy(machines=[machine_file("Milan")], **options)
    with pytest.raises(SemiOpenError, match=r"only AMD processor.*--allow-milan"):
        strict(policy(machines=[machine_file("Milan")]))
    with pytest.warns(SemiOpenWarning, match="permit Milan, and these do not"):
        narrowed = strict(policy(tcb_floors=["Milan:snp=24", "Genoa:snp=23"]))
    assert [*narrowed.tcb_floors] == ["Genoa"]


def test_strictness_raises_an_old_policy_and_never_widens_it():
    old = policy(tcb_floors=["Genoa:snp=23,bootloader=10", "Genoa/00a10f11:microcode=90"])
    raised = strict(old)
    assert raised.tcb_floors == {"Genoa": {"snp": 28, "bootloader": 10}}
    assert raised.variant_floors == {"Genoa": {"00a10f11": {"microcode": 90}}}
    assert (raised.mitigation_bits, raised.platform_bits) == ({"Genoa": [1]}, {"Genoa": [5]})
    assert strict(policy()) == strict()


def test_a_strict_policy_is_carried_whole_and_changed_by_parts():
    old = strict(tcb_floors=["Genoa:snp=23,mitigations=0"])
    assert policy(old) == old
    assert old.mitigation_bits == {"Turin": [0]}
    changed = policy(old, tcb_floors=["Turin:snp=7"])
    assert dict(changed) == dict(old) | {"tcb_floors": {"Genoa": {"snp": 23}, "Turin": {"snp": 7}}}
    assert policy(old, strict=False) == policy(tcb_floors=["Genoa:snp=23", "Turin:snp=5"])
    assert policy(strict(tees=["sev-snp", "tdx"])) == strict()


@pytest.mark.parametrize("floors", [[], ["TDX/1:module=6"]])
def test_a_strict_policy_for_tdx_stays_strict_for_sev_snp(floors, machine_file):
    old = strict(tees=["tdx"], tcb_floors=floors)
    assert policy(old) == strict()
    assert policy(old, tcb_floors=["Genoa:snp=30"]) == strict(tcb_floors=["Genoa:snp=30"])
    with pytest.raises(SemiOpenError, match="is a Milan"):
        policy(old, ["sev-snp", "tdx"], machines=[machine_file("Milan")])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"strict": True}, []),
        ({"strict": True, "tees": ["sev-snp", "tdx"]}, []),
        ({"tees": ["tdx"]}, []),
        ({}, ["Turin below snp=5, without mitigation bit 0, without platform bit 5", "Milan pro"]),
        ({"tcb_floors": ["Genoa:snp=28,microcode=86"]}, ["Genoa without mitigation bit 1, with"]),
        ({"tcb_floors": ["Genoa:snp=28,microcode=86,mitigations=2,platform=32"]}, []),
        ({"strict": True, "tcb_floors": ["Genoa:snp=27"]}, [": Genoa below snp=28. "]),
        ({"strict": True, "tcb_floors": ["Genoa/00aa0f02:microcode=26"]}, ["Genoa with old micro"]),
        (
            {"strict": True, "tcb_floors": ["Genoa/00a10f10:microcode=9"]},
            ["unknown CPUID 00a10f10"],
        ),
        ({"allow_milan": True}, ["admits Milan processors"]),
        ({"strict": True, "vmpl": 1}, ["VMPL 1"]),
        ({"tees": ["tdx"], "tdx_statuses": ["tdrelaunchadvised"]}, ["rates TDRelaunchAdvised."]),
    ],
)
@pytest.mark.filterwarnings("ignore:The floor on microcode")
def test_each_way_of_admitting_more_is_named(options, expected):
    found = cautions(options.get("tees", ["sev-snp"]), policy(**options))
    assert all(words in each for words, each in zip(expected, found, strict=True))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tcb_floors": ["Genoa/Bergamo:microcode=27"]}, "not a processor's CPUID"),
        ({"tcb_floors": ["Genoa/00aa0f02:mitigations=2"]}, "not a part of the Genoa/00aa0f02"),
        ({"tcb_floors": ["Genoa:mitigations=0x10000000000000000"]}, "not a TCB part"),
        ({"tees": ["tdx"], "tcb_floors": ["TDX/1.5:module=1"]}, "major version"),
        ({"tees": ["tdx"], "tcb_floors": ["TDX:platform=1"]}, "not a part of the TDX"),
        ({"tees": ["tdx"], "forbid_smt": True}, "is for sev-snp"),
        ({"tees": ["tdx"], "allow_milan": True}, "is for sev-snp"),
        ({"allow_milan": True, "strict": False}, "--no-strict"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(SemiOpenError, match=cause):
        policy(**options)


def test_bits_for_a_product_with_no_floor_are_malformed():
    with pytest.raises(FormatError, match="must be in tcb_floors"):
        HardwarePolicy.parse(b'{"mitigation_bits": {"Genoa": [1]}}', "The policy")


@pytest.mark.parametrize(("name", "register"), [("v5-old-tcb", 1), ("v4-debug", 2)])
def test_a_real_measurement_with_a_zero_rtmr_is_refused_typed_or_carried(sample, name, register):
    real = sample(f"tdx/{name}")
    listed = [verify_evidence(real.file, **real.options).measurement]
    for like, typed in ((None, listed), (HardwarePolicy(measurements=listed), [])):
        with pytest.raises(SemiOpenError, match=f"RTMR {register} is zero"):
            policy(like, ["tdx"], measurements=typed)


def test_a_machine_file_shows_before_any_request_what_would_be_refused(sample, tmp_path):
    def warned(machine):
        (tmp_path / "machine.json").write_bytes(machine.to_bytes())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            strict(machines=[tmp_path / "machine.json"])
        return " ".join(str(each.message) for each in caught)

    def real(name):
        return describe_report(Evidence(tee="sev-snp", report=sample(name).data)).machine

    assert "only a report of version 5" in warned(real("snp/genoa-v3"))
    turin = real("snp/turin-v5")
    assert warned(turin).endswith("now. The machine's TCB has snp=4, below the floor of 5.")
    updated = turin.model_copy(update={"tcb": turin.tcb | {"snp": 5}})
    assert warned(updated) == ""
    assert "platform_info lacks" in warned(updated.model_copy(update={"platform_bits": []}))
    released = Machine(tee="sev-snp", product="Turin", chip_id=CHIP_ID, tcb=updated.tcb)
    assert "from an earlier release" in warned(released)
    assert "will be refused" not in warned(released)
