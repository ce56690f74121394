"""The HTTP layer: routes, wire formats, streams, errors and metrics."""
