"""What a drafter gains and costs at real widths, and how often a trained one is right."""
