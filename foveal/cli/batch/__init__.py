"""What the commands that work through many files share: inputs, the runner and the journal."""
