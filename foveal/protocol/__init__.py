"""The types that the layers pass to each other, which belong to no wire format."""
