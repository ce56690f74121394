"""The one service behind the command line, the Python API and every HTTP route."""
