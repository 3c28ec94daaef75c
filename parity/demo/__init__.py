"""The bundled demo: generated scenes (`scenes`) and the networks trained on them (`networks`)."""
