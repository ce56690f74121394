"""Everything that holds weights. The engine uses it through `interfaces` and `registry`."""
