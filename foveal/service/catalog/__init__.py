"""The models that a server offers: one that is always loaded, or several that load on demand."""
