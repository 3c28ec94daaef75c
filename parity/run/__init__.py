"""Only a name that the manual has shown: `parity.run.evidence.results.annotate`."""
