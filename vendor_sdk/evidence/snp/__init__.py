"""Verifying AMD SEV-SNP reports."""
