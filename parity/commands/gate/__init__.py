"""The accuracy gate: each target's own pipeline over a data set, against the reference's."""
