"""What the formats share in reading an answer as it arrives."""
