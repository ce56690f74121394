"""From what a request asks of its answer to a checked llguidance grammar. Knows no model."""
