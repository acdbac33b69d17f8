"""The plugin's part of a hardware report."""

from offramp_xnnpack import binding, machine, selftest


def test_the_description_names_the_build_and_the_cpus_features():
    facts = machine.describe()
    assert facts["XNNPACK"] == "the bundled build"
    assert {"SSE41", "NEON"} & set(facts["CPU features"].split())
    assert facts["fp16 kernels"] in ("yes", "no")


def test_a_build_that_does_not_load_is_described_without_its_path(monkeypatch):
    monkeypatch.setenv(binding.LIBRARY_VARIABLE, "/private/libXNNPACK.so")
    for name in "tested_library", "has_fp16_kernels":  # Without their caches.
        monkeypatch.setattr(selftest, name, getattr(selftest, name).__wrapped__)
    facts = machine.describe()
    assert "does not start" in facts["fp16 kernels"] and "private" not in str(facts)
