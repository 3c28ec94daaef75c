"""The steps around the network, each defined once for every backend."""
