"""Appraising SEV-SNP and TDX evidence at the vendor. docs/spec/attestation.md lists the checks."""
