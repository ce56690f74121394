"""HTTP only: OpenAI's formats, routes, streams, errors and metrics."""
