"""What the commands that ask about many files share."""
