"""One module for each kind of cache that a layer may keep."""
