"""What can be done with a prepared request: one module for each task."""
