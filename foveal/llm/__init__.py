"""The Python API. It runs the server's own Service, without HTTP."""
