"""What the formats' parsers share. Anything that is not a valid call stays text."""
